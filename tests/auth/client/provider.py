"""An authorization server on loopback that rotates refresh tokens, and notices their reuse."""

import http.server
import json
import secrets
import ssl
import time
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx2

from mcpipe import Identity
from mcpipe.auth import pkce

#: Loading the real certificates takes longer than a sign-in on loopback, which needs none.
_NO_AUTHORITIES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


async def visit(url):
    """A browser whose user agrees at once."""
    async with httpx2.AsyncClient(trust_env=False, verify=_NO_AUTHORITIES) as browser:
        await browser.get(url, follow_redirects=True)


class Provider(http.server.ThreadingHTTPServer):
    """It is also the verifier of its own tokens, all of which start with SECRET."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.asked, self.sign_ins, self.forms = [], [], []
        self.codes, self.access, self.refresh = {}, {}, {}
        self.lifetime, self.delay, self.user = 600, 0, "ada"
        #: Changes to the query that the browser takes back, and a fixed answer to token requests.
        self.callback, self.token_answer = {}, None
        names = "authorization", "token", "registration", "revocation"
        self.metadata = {
            "issuer": self.url,
            "code_challenge_methods_supported": ["S256"],
            "authorization_response_iss_parameter_supported": True,
            **{f"{name}_endpoint": f"{self.url}/{name}" for name in names},
        }

    @property
    def grants(self):
        return [form["grant_type"] for form in self.forms]

    async def verify(self, token):
        return Identity(*self.access[token]) if token in self.access else None

    def authorize(self, query):
        self.sign_ins.append(query)
        self.codes[code := secrets.token_hex()] = query
        back = {"code": code, "state": query["state"], "iss": self.url, **self.callback}
        return f"{query['redirect_uri']}?{urlencode({k: v for k, v in back.items() if v})}"

    def token(self, form):
        self.forms.append(form)
        if self.token_answer:
            return self.token_answer
        granted = self.user, form.get("scope", "")
        if form["grant_type"] == "authorization_code":
            asked = self.codes.pop(form["code"])
            assert pkce.matches(form["code_verifier"], asked["code_challenge"])
            assert all(form[key] == asked[key] for key in ("resource", "redirect_uri", "client_id"))
            granted = self.user, asked.get("scope", "")
        elif form["grant_type"] == "refresh_token":
            if not (granted := self.refresh.pop(form["refresh_token"], None)):
                self.access.clear()
                self.refresh.clear()
                return 400, {"error": "invalid_grant"}
            time.sleep(self.delay)
        access, refresh = (f"SECRET{secrets.token_hex()}" for _ in range(2))
        self.access[access] = self.refresh[refresh] = granted
        tokens = {"access_token": access, "token_type": "Bearer", "expires_in": self.lifetime}
        for_person = form["grant_type"] != "client_credentials"
        return 200, tokens | ({"refresh_token": refresh} if for_person else {})


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.server.asked.append(url.path)
        if url.path == "/authorization":
            self.reply(302, {}, location=self.server.authorize(dict(parse_qsl(url.query))))
        else:
            self.reply(200, self.server.metadata)

    def do_POST(self):
        self.server.asked.append(self.path)
        form = dict(parse_qsl(self.rfile.read(int(self.headers["content-length"])).decode()))
        if self.path == "/registration":
            self.reply(201, {"client_id": secrets.token_hex()})
        elif self.path == "/token":
            self.reply(*self.server.token(form | {"authorization": self.headers["authorization"]}))
        else:
            for tokens in (self.server.access, self.server.refresh):
                tokens.pop(form["token"], None)
            self.reply(200, {})

    def reply(self, status, document, **headers):
        self.send_response(status)
        for header in {"content-type": "application/json", **headers}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    def log_message(self, *args):
        pass
