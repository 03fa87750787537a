"""The data folder as a whole."""

import asyncio
import logging

from banyan.settings.config import StorageConfig, user_path
from banyan.storage.batches import BatchStore
from banyan.storage.conversations import ConversationStore
from banyan.storage.database import Database, StorageError, default_folder
from banyan.storage.files import FileStore
from banyan.storage.responses import ResponseStore

logger = logging.getLogger(__name__)

SWEEP_SECONDS = 600


class DataFolder:
    """Nothing is made on disk until something is stored."""

    def __init__(self, config: StorageConfig) -> None:
        path = config.file_storage_path
        self.database = Database(user_path(path).absolute() if path else default_folder())
        self.files = FileStore(self.database)
        self.batches = BatchStore(self.database, self.files)
        self.responses = ResponseStore(self.database, config.response_ttl)
        self.conversations = ConversationStore(self.database)

    async def sweep(self) -> None:
        """Frees the space of what has expired. Readers never depend on it: they check the time themselves."""
        if self.database.exists():
            await self.responses.sweep()
            await self.batches.sweep()
            await self.files.sweep()

    async def keep_swept(self) -> None:
        while True:
            try:
                await self.sweep()
            except StorageError as error:
                logger.warning("%s: %s", self.database.folder, error.message)
            await asyncio.sleep(SWEEP_SECONDS)
