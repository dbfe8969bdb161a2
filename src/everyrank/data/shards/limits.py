"""Bounds that keep a small compressed file from filling memory or disk."""

from everyrank.utils.settings import Positive, Settings


class Limits(Settings):
    """Bounds on what a compressed file may unpack to."""

    member_mb: Positive = 2048
    """The largest single file or archive member, in MiB."""
    line_mb: Positive = 64
    """The longest line of a file of records, or entry of a JSON array, in MiB of characters."""
    expansion: Positive = 1000
    """How many times its own size an archive may unpack to, beyond one largest member."""
    megapixels: Positive = 64
    """The largest image, in millions of pixels. Decoding takes up to 16 bytes a pixel."""

    @property
    def member_bytes(self) -> int:
        return int(self.member_mb * 2**20)

    @property
    def longest_line(self) -> int:
        return int(min(self.line_mb, self.member_mb) * 2**20)

    def unpacked_bytes(self, archive_bytes: int) -> int:
        return self.member_bytes + int(self.expansion * archive_bytes)
