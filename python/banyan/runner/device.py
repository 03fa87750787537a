"""The choice between a GPU and the CPU. A machine with a card gets the CPU only by asking for it."""

import torch

from banyan.process.cards import Card, visible_cards
from banyan.settings.config import RunnerConfig, StartupError
from banyan_kernel.devices import gpu_obstacle

OLDEST_DRIVERS = {"11": 450, "12": 525, "13": 580}  # by the major version of CUDA
_OR_CPU = "To run slowly on the CPU instead, give --device cpu."


def choose_device(config: RunnerConfig) -> torch.device:
    if config.device == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        if obstacle := gpu_obstacle():
            raise StartupError(f"{obstacle}. Install them, or use --device cpu.")
        return torch.device("cuda", torch.cuda.current_device())
    if cards := visible_cards():
        raise StartupError(f"torch cannot use this machine's {cards[0].name}. {_remedy(cards[0])} {_OR_CPU}")
    if config.device == "cuda":
        raise StartupError("--device cuda was given, and torch finds no GPU. Check the driver, or use --device cpu.")
    return torch.device("cpu")


def _remedy(card: Card) -> str:
    cuda = torch.version.cuda
    if cuda is None:
        return (
            f"torch {torch.__version__} is built for the CPU alone. Install a build for CUDA 13, which needs driver "
            f"{OLDEST_DRIVERS['13']} or newer, or for CUDA 12, which needs {OLDEST_DRIVERS['12']}. "
            f"The driver is {card.driver}."
        )
    needed = OLDEST_DRIVERS.get(cuda.partition(".")[0])
    if needed and int(card.driver.partition(".")[0]) < needed:
        return (
            f"Its build for CUDA {cuda} needs driver {needed} or newer, and the driver is {card.driver}. "
            "Upgrade the driver, or install a build of torch for an older CUDA, as docs/quickstart.md shows."
        )
    return f"It is built for CUDA {cuda}, and the driver is {card.driver}. `torch.cuda.init()` gives CUDA's own error."
