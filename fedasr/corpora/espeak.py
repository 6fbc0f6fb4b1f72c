"""Speech synthesis with the espeak-ng library that `espeakng-loader` ships."""

import ctypes
from typing import Any

import espeakng_loader
import numpy as np

from fedasr.errors import AuditError

# From espeak-ng's speak_lib.h.
_SYNCHRONOUS, _RATE, _PITCH, _BY_CHARACTER, _UTF8 = 2, 1, 3, 1, 1
_CALLBACK = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(ctypes.c_short), ctypes.c_int, ctypes.c_void_p
)


class Synthesizer:
    def __init__(self) -> None:
        self._library = ctypes.CDLL(espeakng_loader.get_library_path())
        data = espeakng_loader.get_data_path().encode()
        self.sample_rate: int = self._library.espeak_Initialize(_SYNCHRONOUS, 0, data, 0)
        self._chunks: list[np.ndarray] = []
        # The library holds only a pointer, so the callback has to be kept alive here.
        self._callback = _CALLBACK(self._receive)
        self._library.espeak_SetSynthCallback(self._callback)

    def speak(self, text: str, voice: str, words_per_minute: int, pitch: int) -> np.ndarray:
        """16-bit samples. `pitch` runs from 0 to 100."""
        if self._library.espeak_SetVoiceByName(voice.encode()):
            raise AuditError(f"espeak-ng has no voice {voice!r}.")
        self._library.espeak_SetParameter(_RATE, words_per_minute, 0)
        self._library.espeak_SetParameter(_PITCH, pitch, 0)
        self._chunks.clear()
        data = text.encode()
        size = ctypes.c_size_t(len(data) + 1)
        self._library.espeak_Synth(data, size, 0, _BY_CHARACTER, 0, _UTF8, None, None)
        return np.concatenate(self._chunks)

    def _receive(self, samples: Any, count: int, _events: Any) -> int:
        if count > 0:
            self._chunks.append(np.ctypeslib.as_array(samples, (count,)).copy())
        return 0
