"""Models that give one vector for a text: embedders, classifiers, reward models and cross-encoders."""
