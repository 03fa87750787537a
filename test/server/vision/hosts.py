"""A web server on a free loopback port, for the server to fetch images from."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Host(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.name, self.asked, self.pages = f"127.0.0.1:{self.server_port}", [], {}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def serve(self, path, body=b"", status=200, **headers):
        """The page's URL. The body is bytes, or an iterable of chunks, which is sent without a length."""
        self.pages[path] = status, headers, body
        return f"http://{self.name}{path}"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        status, headers, body = self.server.pages[self.path]
        if isinstance(body, bytes):
            headers, body = {"Content-Length": len(body)} | headers, [body]
        with contextlib.suppress(OSError):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            for chunk in body:
                self.wfile.write(chunk)

    def log_message(self, *_):
        pass
