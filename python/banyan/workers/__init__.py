"""The loop, and the processes behind the front: the scheduler's, a rank's and the detokenizer's."""
