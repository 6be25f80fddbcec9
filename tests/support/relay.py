"""A TCP relay on loopback, whose link can be cut as a pulled cable cuts it: without a word to either end."""

import contextlib
import socket
import threading


class Relay:
    def __init__(self, port):
        self._port, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._links, self._lost = [], set()
        self.is_cut = self.drops_replies = self._refuses = False
        threading.Thread(target=self._accept, daemon=True).start()

    def restore(self):
        """Connections that have lost bytes are reset."""
        self.is_cut = self.drops_replies = self._refuses = False
        for end in list(self._lost):
            self._end(end)

    def close_links(self):
        """Until `restore`, each connection ends at once, as it does when the server is down and not the network."""
        self._refuses = True
        for end in self._links:
            self._end(end)

    def close(self):
        for end in self._listener, *self._links:
            self._end(end)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                if self._refuses:
                    near.close()
                    continue
                try:
                    far = socket.create_connection(("127.0.0.1", self._port))
                except OSError:
                    near.close()
                    continue
                self._links += near, far
                for ends in (near, far, False), (far, near, True):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, target, is_reply):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if self.is_cut or (is_reply and self.drops_replies) or target in self._lost:
                    self._lost.add(target)
                else:
                    target.sendall(data)
        if self.is_cut:
            self._lost.add(target)
        else:
            self._end(target)

    @staticmethod
    def _end(end):
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
        end.close()
