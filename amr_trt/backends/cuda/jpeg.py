"""One camera's JPEGs, decoded by nvJPEG into memory that stays on the GPU.

It gives only a plain JPEG whose blocks are all there. So whatever is refused is refused by the CPU.
"""

import logging
import threading
import zlib
from collections import defaultdict
from ctypes import CDLL

import cv2
import numpy as np
import pycuda.driver as pycuda
from cuda.bindings import driver
from numpy.typing import NDArray

from amr_trt.backends.cuda.device import Device, Stream
from amr_trt.backends.cuda.huffman import JPEG_KERNELS, BlockCount
from amr_trt.backends.cuda.kernels import Launcher
from amr_trt.backends.cuda.memory import Arena
from amr_trt.backends.cuda.nvjpeg import (
    EngineNvjpeg,
    KernelNvjpeg,
    Nvjpeg,
    NvjpegError,
    load_nvjpeg,
    version_of,
)
from amr_trt.core.encodings import Layout
from amr_trt.core.image import Bytes, DeviceImage
from amr_trt.core.kernels import Launch
from amr_trt.sensors.camera.jpeg import PlainJpeg, decode_jpeg, plain_jpeg

_WAYS: tuple[type[Nvjpeg], ...] = (EngineNvjpeg, KernelNvjpeg)  # The first that works is used.
_MOST_HELD = 512 * 2**20  # Of pictures. A running pipeline holds a few.
_LEAST_BLOCK = 2**20
_SPARE_BYTES = 256  # After a picture, for a kernel that reads whole words.
_MOST_COUNTS = 4
_CLOSE_LEVELS = 8
_NO_BYTES: Bytes = np.empty(0, np.uint8)

log = logging.getLogger(__name__)


class GpuJpegDecoder:
    """It loads and allocates nothing until its first JPEG. Any thread may call it."""

    def __init__(self, device: Device) -> None:
        self.name, self.closed = "", False
        self._device, self._arena = device, Arena()
        # Two, so that taking samples of one picture never waits for the next to be decoded.
        self._decoding, self._reading = threading.Lock(), threading.Lock()
        self._nvjpeg: Nvjpeg | None = None
        self._tried = False
        self._said: set[str] = set()
        self._free: defaultdict[int, list[int]] = defaultdict(list)  # Addresses, by their size.
        self._held = 0
        self._staged = self._samples = _NO_BYTES

    def decode(self, data: Bytes) -> DeviceImage | None:
        with self._decoding, self._device.current():
            if not self._tried and not self.closed:
                self._open()
            if self._nvjpeg is None:
                return None
            try:
                return self._decode(self._nvjpeg, data, self._nvjpeg.least_pixels)
            except (NvjpegError, pycuda.MemoryError) as error:
                if str(error) not in self._said:
                    self._said.add(str(error))
                    log.info("A JPEG goes to the CPU, as %s. Later ones are only counted.", error)
                return None

    def runs(self, address: int, starts: NDArray[np.intp], size: int) -> Bytes | None:
        """None once it is closed."""
        runs_at, total = 4 * starts.size, size * starts.size
        with self._reading, self._device.current():
            if self.closed:
                return None
            if self._samples.size < runs_at + total:
                self._samples, self._samples_at = self._arena.pinned(_rounded(runs_at + total))
            self._samples[:runs_at].view(np.int32)[:] = starts.ravel()
            places = address, self._samples_at, self._samples_at + runs_at
            gather = Launch(JPEG_KERNELS, "gather", total, places, (size, total))
            self._launcher.load([gather])(self._reads)
            self._reads.wait()
            return self._samples[runs_at:][:total].reshape(*starts.shape, size).copy()

    def download(self, address: int, size: int) -> Bytes | None:
        """None once it is closed."""
        pixels = np.empty(size, np.uint8)
        with self._reading, self._device.current():
            if self.closed:
                return None
            self._reads.download(pixels.ctypes.data, address, size)
            self._reads.wait()
        return pixels

    def close(self) -> None:
        with self._decoding, self._reading, self._device.current():
            self.closed, self._nvjpeg = True, None
            self._staged = self._samples = _NO_BYTES
            self._arena.close()

    def _open(self) -> None:
        self._tried = True
        try:
            library = load_nvjpeg(driver.CUDA_VERSION // 1000)
            self._counts, self._decodes, self._reads = (self._arena.stream() for _ in range(3))
            self._done = self._arena.event(sleeping=True)
            self._launcher = Launcher(self._device, self._arena)
            self._nvjpeg = self._first_that_works(library)
            self.name = f"nvJPEG {version_of(library)}, {self._nvjpeg.way}"
        except (NvjpegError, pycuda.MemoryError) as error:
            log.warning(
                "JPEGs are decoded on the CPU, which is slower, as %s. Install the nvJPEG of this "
                "machine's CUDA, such as `sudo apt install libnvjpeg-12-6` on JetPack 6.2.",
                error,
            )

    def _first_that_works(self, library: CDLL) -> Nvjpeg:
        why = ""
        for way in _WAYS:
            try:
                with Arena() as trial:
                    nvjpeg = trial.enter_context(way(library, int(self._decodes.handle)))
                    self._check(nvjpeg)
                    self._arena.push(trial.pop_all())
                    return nvjpeg
            except NvjpegError as error:
                why = str(error)
        raise NvjpegError(why)

    def _check(self, nvjpeg: Nvjpeg) -> None:
        """A library that was built for other GPUs loads as well as the right one."""
        colours = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)
        data = cv2.imencode(".jpg", cv2.resize(colours, (128, 96)))[1].ravel()
        found, expected = self._decode(nvjpeg, data, 0).data, decode_jpeg(data).ravel()
        if cv2.norm(found, expected, cv2.NORM_INF) > _CLOSE_LEVELS:
            raise NvjpegError("nvJPEG gives wrong pixels for a known picture")

    def _decode(self, nvjpeg: Nvjpeg, data: Bytes, least_pixels: int) -> DeviceImage:
        if not (jpeg := plain_jpeg(data, least_pixels)):
            raise NvjpegError("it is small, or not baseline in 4:2:0, 4:2:2, 4:4:4 or grey")
        header, count = jpeg.header, BlockCount(jpeg)
        pixels = self._room_for(data, jpeg)
        image = DeviceImage(
            pixels, header.width, header.height, Layout.MONO8 if header.grey else Layout.BGR
        )
        if self._staged.size < count.size:
            size = _rounded(count.size)
            self._twin, self._staged = self._arena.device(size), self._arena.pinned(size)[0]
        file = count.write_file(self._staged)
        try:
            nvjpeg.begin(file, header.grey, pixels.address, image.step)
            count.write_chunks(self._staged)
            self._counts.upload(self._twin, self._staged.ctypes.data, count.size)
            self._enqueue_count(count)
            nvjpeg.work()
            self._wait(self._counts)
            for _ in range(_MOST_COUNTS):
                if not count.is_settled:
                    self._enqueue_count(count)
                    self._wait(self._counts)
            if not count.is_whole:
                raise NvjpegError("its data does not fit its picture exactly")
            nvjpeg.finish()
        finally:
            self._counts.wait()
            self._wait(self._decodes)
        return image

    def _enqueue_count(self, count: BlockCount) -> None:
        places = tuple(self._twin + offset for offset in (0, count.chunks_at, count.file_at))
        launch = Launch(JPEG_KERNELS, "count_blocks", count.threads, places, (count.threads,))
        # Twice, as a block of threads can end before the one ahead of it has settled.
        self._launcher.load([launch, launch])(self._counts)
        self._counts.download(self._staged.ctypes.data, self._twin, count.file_at)

    def _wait(self, stream: Stream) -> None:
        """Asleep, where the stream's own wait would spin."""
        stream.record(self._done)
        self._done.wait()

    def _room_for(self, data: Bytes, jpeg: PlainJpeg) -> "GpuPixels":
        size = jpeg.header.width * jpeg.header.height * (1 if jpeg.header.grey else 3)
        free = self._free[room := _rounded(size + _SPARE_BYTES)]
        if not free:
            if self._held + room > _MOST_HELD:
                raise NvjpegError("too many pictures are held on the GPU")
            free.append(self._arena.device(room))
            self._held += room
        return GpuPixels(self, free, size, data, jpeg.scan)


class GpuPixels:
    """`DevicePixels`, which stand in a slot as its buffer does."""

    uploaded = None  # They are ready.

    def __init__(
        self, decoder: GpuJpegDecoder, free: list[int], size: int, file: Bytes, scan: Bytes
    ) -> None:
        self._decoder, self._free, self._address, self._size = decoder, free, free.pop(), size
        self._file, self._scan = file, scan

    def __del__(self) -> None:
        """Slots, health, the scene and the overlay hold a frame, each for its own time."""
        self._free.append(self._address)

    @property
    def address(self) -> int:
        return 0 if self._decoder.closed else self._address

    def checksum(self) -> int:
        return zlib.crc32(self._scan.data)

    def runs(self, starts: NDArray[np.intp], size: int) -> Bytes | None:
        if starts.min() < 0 or starts.max() + size > self._size:
            raise IndexError("a sample lies outside the picture")
        return self._decoder.runs(self._address, starts, size)

    def download(self) -> Bytes:
        pixels = self._decoder.download(self._address, self._size)
        return decode_jpeg(self._file).ravel() if pixels is None else pixels


def _rounded(size: int) -> int:
    """Memory is never freed early, as that stalls the whole GPU, so it comes in few sizes."""
    return max(_LEAST_BLOCK, 1 << (size - 1).bit_length())
