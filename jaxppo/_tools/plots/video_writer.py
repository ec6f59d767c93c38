"""Writes video frames to a file through ffmpeg."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxppo._utils import files
from jaxppo._utils.files import local_path
from jaxppo._utils.messages import require

_MIN_PIXELS = 256
_MARK = b"Filmed by jaxppo"
_ENCODINGS = {
    # What browsers play, which needs even sides.
    ".mp4": ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-c:v", "libx264", "-pix_fmt", "yuv420p"],
    # Viewers play at most 50 frames a second. With a palette each, ffmpeg need not hold them all.
    ".gif": [
        "-vf",
        "fps='min(source_fps,50)',split[a][b];"
        "[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1",
    ],
}


class VideoWriter:
    """Pipes frames to ffmpeg. imageio's writer would fork, which JAX's threads do not allow."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._target = local_path(path, "The video's path")
        self._suffix = self._target.suffix.lower()
        if self._suffix not in _ENCODINGS or self._target.is_dir():
            raise ValueError(f"The video's path is {str(path)!r}; give an .mp4 or .gif file.")
        self._ffmpeg = require("imageio_ffmpeg", "video").get_ffmpeg_exe()
        self._process: Any = None
        self._shape: tuple[int, ...] = ()

    @contextlib.contextmanager
    def recording(self, fps: float) -> Iterator[None]:
        """Records a draft, which replaces an earlier video once whole. A user's file is renamed."""
        files.check_writable(self._target.parent)
        target = self._target.resolve()
        with files.scratch_in(target.parent) as scratch:
            self._fps, self._draft = fps, scratch / f"draft{self._suffix}"
            try:
                yield
            finally:
                stderr = self._process and self._process.communicate()[1]
                if stderr and self._process.returncode:
                    cause = stderr.decode(errors="replace").strip()
                    raise OSError(f"ffmpeg could not write {self._target}: {cause}")
            if self._process.returncode:
                raise OSError(f"ffmpeg ended with status {self._process.returncode}.")
            self._mark()
            if target.exists() and target.stat().st_size and not _is_marked(target):
                files.set_aside(target)
            files.move_into_place(self._draft, target)

    def _mark(self) -> None:
        """Marks the file as jaxppo's, with a last block that players skip."""
        with self._draft.open("r+b") as file:
            if self._suffix == ".gif":  # A comment, before the closing byte.
                file.seek(-1, os.SEEK_END)
                file.write(b"\x21\xfe" + bytes([len(_MARK)]) + _MARK + b"\0;")
            else:
                file.seek(0, os.SEEK_END)
                file.write((8 + len(_MARK)).to_bytes(4) + b"free" + _MARK)

    def add(self, picture: Any) -> None:
        frame = np.asarray(picture)
        self._shape = self._shape or frame.shape
        if frame.shape != self._shape or frame.shape[2:] != (3,):
            raise ValueError(
                f"The env drew a picture of shape {frame.shape}; each must be the same "
                "[height, width, 3], with values from 0 to 255."
            )
        zoom = -(-_MIN_PIXELS // max(frame.shape[:2]))
        frame = frame.astype(np.uint8).repeat(zoom, 0).repeat(zoom, 1)
        self._process = self._process or self._start(*frame.shape[:2])
        self._process.stdin.write(frame.tobytes())

    def _start(self, height: int, width: int) -> subprocess.Popen[bytes]:
        source = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {self._fps} -i -".split()
        command = [self._ffmpeg, "-v", "error", *source, *_ENCODINGS[self._suffix], self._draft]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE)


def _is_marked(video: Path) -> bool:
    with video.open("rb") as file:
        file.seek(max(0, video.stat().st_size - 2 * len(_MARK)))
        return _MARK in file.read()
