"""A mock OAuth 2 token endpoint on loopback, whose unsigned tokens Kafka's own validator takes."""

import base64
import contextlib
import http.server
import json
import ssl
import threading
import time
import urllib.parse
import uuid


def unsigned_token(subject, seconds=600):
    """Returns a JSON Web Token with no signature."""
    claims = {"sub": subject, "exp": time.time() + seconds, "jti": uuid.uuid4().hex}
    parts = (base64.urlsafe_b64encode(json.dumps(part).encode()) for part in ({"alg": "none"}, claims))
    return "".join(f"{part.decode().rstrip('=')}." for part in parts)


class TokenEndpoint(contextlib.AbstractContextManager):
    """Gives any client that knows `secret` a token in its own name. With a PEM file, it speaks TLS."""

    def __init__(self, secret, *, seconds=600, pem=None):
        self.secret, self.seconds = secret, seconds
        self.tokens, self.forms = [], []
        self.fixed_answer = None
        """A status, headers and a body that replace the true answer."""
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.endpoint = self
        if pem:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(pem)
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if pem else 'http'}://127.0.0.1:{self._server.server_port}/token"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def answer(self, authorization, form):
        self.forms.append(form)
        if self.fixed_answer:
            return self.fixed_answer
        credentials = base64.b64decode(authorization.removeprefix("Basic ")).decode()
        client, secret = map(urllib.parse.unquote_plus, credentials.split(":"))
        if secret != self.secret:
            return 401, {}, {"error": "invalid_client", "error_description": f"{secret} is not the secret"}
        self.tokens.append(unsigned_token(client, self.seconds))
        return 200, {}, {"access_token": self.tokens[-1], "token_type": "Bearer", "expires_in": self.seconds}

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        form = dict(urllib.parse.parse_qsl(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()))
        status, headers, answer = self.server.endpoint.answer(self.headers["Authorization"], form)
        body = json.dumps(answer).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
