"""Follows which channels play drums: the tenth, and those that GM2, GS or XG turn into drums."""

import re

_GM_DRUM_CHANNEL = 9
_GM2_DRUM_BANK, _GM2_MELODY_BANK, _XG_DRUM_BANKS = 120, 121, (126, 127)
_GS_RESET = re.compile(rb"\x41.\x42\x12\x40\x00\x7f\x00", re.DOTALL)
_GS_RHYTHM_PART = re.compile(rb"\x41.\x42\x12\x40([\x10-\x1f])\x15(.)", re.DOTALL)
_XG_RESET = re.compile(rb"\x43.\x4c\x00\x00\x7e\x00", re.DOTALL)
_XG_PART_MODE = re.compile(rb"\x43.\x4c\x08([\x00-\x0f])\x07(.)", re.DOTALL)
_GS_CHANNELS = (9, *range(9), *range(10, 16))  # GS counts its parts from the drums.


class Drums:
    def __init__(self) -> None:
        self._is_gs = self._is_xg = False
        self._by_part = {_GM_DRUM_CHANNEL: True}
        self._by_bank: dict[int, bool] = {}

    def play_on(self, channel: int) -> bool:
        return self._by_bank.get(channel, self._by_part.get(channel, False))

    def select_bank(self, channel: int, bank: int) -> None:
        self._by_bank.pop(channel, None)
        # In GS, the same two banks hold the melodic sounds of older modules.
        is_xg_kit = bank in _XG_DRUM_BANKS and (self._is_xg or not self._is_gs)
        if bank in (_GM2_DRUM_BANK, _GM2_MELODY_BANK) or is_xg_kit:
            self._by_bank[channel] = bank != _GM2_MELODY_BANK

    def hear(self, system_exclusive: bytes) -> None:
        self._is_gs |= bool(_GS_RESET.match(system_exclusive))
        self._is_xg |= bool(_XG_RESET.match(system_exclusive))
        if match := _GS_RHYTHM_PART.match(system_exclusive):
            self._by_part[_GS_CHANNELS[match[1][0] & 0x0F]] = match[2] != b"\0"
        elif match := _XG_PART_MODE.match(system_exclusive):
            self._by_part[match[1][0]] = match[2] != b"\0"
