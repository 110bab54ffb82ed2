"""The least RTSP camera that FFmpeg will play: JPEG over RTP (RFC 2435), inside the TCP link."""

import base64
import contextlib
import itertools
import socket
import struct
import threading

from amr_trt.sensors.camera.jpeg import read_header
from sources.media import encode, numbered

FPS = 50
_SDP = "v=0\r\ns=test\r\nc=IN IP4 127.0.0.1\r\nt=0 0\r\nm=video 0 RTP/AVP 26\r\na=control:0\r\n"


class RtspServer:
    """Every frame is `numbered(number)`. Lower `clock_rate` to make the stream fall behind."""

    def __init__(self, login, number, port=0):
        self.clock_rate = 1.0
        self._login = base64.b64encode(login.encode()).decode()
        jpeg = encode(".jpg", numbered(number))
        raw = jpeg.tobytes()
        tables = b"".join(part[3:67] for part in raw.split(b"\xff\xdb")[1:3])
        self._payload = struct.pack(">I4B2BH", 0, 1, 255, 64 // 8, 48 // 8, 0, 0, 128) + tables
        self._payload += raw[read_header(jpeg).scan_start : -2]
        self._listener = socket.create_server(("127.0.0.1", port))
        self._listener.settimeout(0.05)
        self.port = self._listener.getsockname()[1]
        self._killed = threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._killed.set()
        self._thread.join()
        self._listener.close()

    def _serve(self):
        while not self._killed.is_set():
            with contextlib.suppress(OSError), self._listener.accept()[0] as link:
                link.settimeout(5)
                with link.makefile() as lines:
                    if self._negotiate(link, lines):
                        self._play(link)

    def _negotiate(self, link, lines):
        while request := list(itertools.takewhile(str.strip, lines)):
            method = request[0].split()[0]
            fields = dict(line.strip().split(": ", 1) for line in request[1:])
            status, extra, body = "200 OK", "", ""
            if fields.get("Authorization") != f"Basic {self._login}":
                status, extra = "401 Unauthorized", 'WWW-Authenticate: Basic realm="test"\r\n'
            elif method == "DESCRIBE":
                extra, body = f"Content-Length: {len(_SDP)}\r\n", _SDP
            elif method == "SETUP" and "TCP" not in fields["Transport"]:
                status = "461 Unsupported Transport"
            elif method == "SETUP":
                extra = "Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n"
            link.sendall(
                f"RTSP/1.0 {status}\r\nCSeq: {fields['CSeq']}\r\n{extra}\r\n{body}".encode()
            )
            if method == "PLAY":
                return True
        return False

    def _play(self, link):
        ticks = 0
        for sequence in itertools.count():
            if self._killed.wait(1 / FPS):
                return
            ticks += int(90000 / FPS * self.clock_rate)
            packet = struct.pack(">BBHII", 0x80, 0x80 | 26, sequence, ticks, 1) + self._payload
            link.sendall(struct.pack(">cBH", b"$", 0, len(packet)) + packet)
