"""Tells a chat or a pager that a call waits for approval, by a signed POST (Standard Webhooks).

A message never holds the call's arguments, since more people read a chat than may approve.
"""

import json
import re
import threading
from base64 import b64decode
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from urllib import request as http
from urllib.parse import urlencode, urlsplit

import standardwebhooks

from rolegate.common.sockets import is_loopback
from rolegate.common.text import printable
from rolegate.store.source import Logger
from rolegate.v1.waiting_call_pb2 import WaitingCall

_MOST_QUEUED = 1000
_TIMEOUT = 10.0  # seconds of silence that end an attempt
_PAUSES = (1.0, 5.0, 20.0)  # seconds before each further attempt
_LAST_WAIT = 2.0  # seconds for queued messages to go out at shutdown
_LEAST_KEY = 24  # bytes, as the standard requires
_LOST, _STOPPING = "webhook not delivered", "rolegate is stopping"

# Chats differ in their markup, and most make links of bare host names, so escaping is not enough.
# Each sign gives way to one that looks like it: its full-width form or, for any dot, a middle dot.
_INERT = {ord(c): chr(ord(c) + 0xFEE0) for c in "!\"#$%&'()*+,/:;<=>?@[\\]^`{|}~"}
_INERT |= dict.fromkeys(map(ord, ".\u2024\u3002\ufe52\uff0e\uff61"), "\N{MIDDLE DOT}")


@dataclass(frozen=True, slots=True)
class Webhook:
    """Where to announce each call that starts to wait. Raises ValueError, which shows no secret.

    url: https, or http on loopback.
    secret: signs each message. It is 24 or more random bytes in base64, perhaps after "whsec_".
    console_url: where the console is mounted, so that a message can link to its Approvals page.
    """

    url: str = field(repr=False)  # whoever knows a chat's hook can post there
    secret: str = field(repr=False)
    console_url: str = ""

    def __post_init__(self) -> None:
        if not is_loopback(_host("the webhook's URL", self.url)) and self.url[:6] != "https:":
            raise ValueError("the webhook's URL is on another machine; use https")
        if self.console_url:
            _host("the console's URL", self.console_url)
        key = b""
        with suppress(ValueError):
            text = self.secret.removeprefix("whsec_")
            key = b64decode(text + "=" * (-len(text) % 4), validate=True)
        if len(key) < _LEAST_KEY:
            raise ValueError(
                f"the webhook's secret is not {_LEAST_KEY} or more bytes in base64; "
                "make one with `openssl rand -base64 32`"
            )


def _host(setting: str, url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url)
        valid = re.fullmatch("https?://[!-~]+", url) and parts.port != 0 and "@" not in parts.netloc
        if valid and parts.hostname and parts.hostname.encode("idna"):
            return parts.hostname
    raise ValueError(f"{setting} is not an http or https URL; write it in ASCII, with no user name")


class WebhookSender:
    """Delivers messages in order, on a thread of its own, so that no check waits for one."""

    def __init__(self, webhook: Webhook, log: Logger) -> None:
        self._webhook, self._log = webhook, log
        self._signer = standardwebhooks.Webhook(webhook.secret)
        # With only these handlers, it follows no redirect, and raises for no status.
        self._opener = http.OpenerDirector()
        self._opener.add_handler(http.HTTPHandler())
        self._opener.add_handler(http.HTTPSHandler())
        if not is_loopback(urlsplit(webhook.url).hostname or ""):
            self._opener.add_handler(http.ProxyHandler())
        self._queue: deque[tuple[str, bytes]] = deque()  # the first is being delivered
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="rolegate-webhook", daemon=True)

    def send(self, call: WaitingCall) -> None:
        """Queues a message, and returns at once. Any thread may call it."""
        body = json.dumps(_message(call, self._webhook.console_url)).encode()
        with self._changed:
            if accepted := len(self._queue) < _MOST_QUEUED and not self._closed:
                self._queue.append((call.id, body))
                self._changed.notify()
                if self._thread.ident is None:
                    self._thread.start()
        if not accepted:
            cause = _STOPPING if self._closed else "too many are queued"
            self._log.error(_LOST, call=call.id, cause=cause)

    def close(self) -> None:
        """Waits briefly for the queued messages, each of which gets one more attempt."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        if self._thread.is_alive():
            self._thread.join(_LAST_WAIT)
        with self._changed:
            lost = len(self._queue)
            self._queue.clear()
        if lost:
            self._log.error(_LOST, count=lost, cause=_STOPPING)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed)
                if not self._queue:
                    return
                first = self._queue[0]
            self._deliver(*first)
            with self._changed, suppress(IndexError):  # `close` may have emptied it
                self._queue.popleft()

    def _deliver(self, call_id: str, body: bytes) -> None:
        for pause in (*_PAUSES, None):
            try:
                status = self._post(call_id, body)
            except Exception as error:  # the thread must live on, for the next message
                # Only its type, since its text may quote the URL.
                cause = type(error.__context__ or error).__name__
            else:
                if 200 <= status < 300:
                    return
                cause = f"status {status}"
                if status < 500 and status not in (408, 429):
                    break
            with self._changed:
                if pause is None or self._closed:
                    break
                self._changed.wait_for(lambda: self._closed, pause)
        self._log.error(_LOST, call=call_id, cause=cause)

    def _post(self, call_id: str, body: bytes) -> int:
        now = datetime.now(UTC)
        headers = {
            "content-type": "application/json",
            "user-agent": "rolegate",
            "webhook-id": call_id,  # the same in each attempt, so that a receiver can drop repeats
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": self._signer.sign(call_id, now, body.decode()),
        }
        request = http.Request(self._webhook.url, body, headers)  # noqa: S310
        with self._opener.open(request, timeout=_TIMEOUT) as response:
            return int(response.status)


def _message(call: WaitingCall, console_url: str) -> dict[str, object]:
    user, tool, workspace = map(_inert, (call.user, call.tool, call.workspace))
    text = f"A call of {tool} by {user} in {workspace} waits for approval. Its id is `{call.id}`."
    link = ""
    if console_url:
        query = urlencode({"workspace": call.workspace}).replace("_", "%5F").replace("~", "%7E")
        link = f"{console_url.rstrip('/')}/approvals?{query}#{call.id}"
    return {
        "type": "approval.requested",
        "timestamp": call.create_time.ToJsonString(),
        "text": f"{text} {link}".strip(),
        "data": {
            "id": call.id,
            "workspace": call.workspace,
            "tool": call.tool,
            "user": call.user,
            "app": call.app,
            "key_id": call.key_id,
            "approver_permissions": list(call.approver_permissions),
            "expire_time": call.expire_time.ToJsonString(),
            "url": link,
        },
    }


def _inert(name: str) -> str:
    """Returns a name as a code span, in which a chat finds no mention, link or markup."""
    return f"`{printable(name, 80).translate(_INERT)}`"
