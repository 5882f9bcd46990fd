"""Stores each workspace's mail in a Maildir, and sends it. It does no access control."""

import hashlib
import re
import smtplib
import string
import threading
from collections.abc import Mapping, Sequence
from email import message_from_bytes, policy
from email.errors import MessageError
from email.headerregistry import Address
from email.message import EmailMessage
from email.utils import formatdate, make_msgid
from mailbox import Maildir
from pathlib import Path

import idna
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel

_MOST_LISTED = 50
_MOST_RULES = 100
_MAILBOX = "X-Mailbox"  # the header that says which address owns a stored message
_ADDRESS = re.compile(r"(?P<name>[^<>]*)<(?P<named>[^<>]+)>|(?P<bare>[^<>]+)")
_ASCII_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


class Summary(BaseModel):
    id: str
    mailbox: str
    sender: str
    to: str
    subject: str
    date: str
    labels: list[str]


class Mail(Summary):
    body: str


class Rule(BaseModel):
    subject_contains: str
    label: str
    author: str


class Template(BaseModel):
    name: str
    subject: str
    body: str


TEMPLATES = {
    template.name: template
    for template in (
        Template(name="welcome", subject="Welcome, $name", body="Hello $name,\n\nWelcome!\n"),
        Template(name="resolved", subject="Ticket $ticket", body="Ticket $ticket is resolved.\n"),
    )
}

AUDIENCES = {
    "customers/europe": ("ana@customer.example", "piet@customer.example"),
    "customers/americas": ("joe@customer.example",),
    "investors": ("board@fund.example",),
}


def subscribers(audience: str) -> Sequence[str]:
    if audience not in AUDIENCES:
        raise ToolError(f"there is no such audience; choose from {', '.join(AUDIENCES)}")
    return AUDIENCES[audience]


def fill(name: str, values: Mapping[str, str]) -> tuple[str, str]:
    """Returns a template's subject and body, with the values filled in."""
    if name not in TEMPLATES:
        raise ToolError(f"there is no such template; choose from {', '.join(TEMPLATES)}")
    subject, body = map(string.Template, (TEMPLATES[name].subject, TEMPLATES[name].body))
    try:
        return subject.substitute(values), body.substitute(values)
    except KeyError as missing:
        raise ToolError(f"the template needs a value for {missing}") from None


class MailStore:
    def __init__(self, root: Path, smtp: tuple[str, int] | None) -> None:
        self._root = root
        self._smtp = smtp
        self._writing = threading.Lock()

    def send(
        self, workspace: str, sender: str, to: Sequence[str], subject: str, body: str
    ) -> Summary:
        author, recipients = _address(sender), [_address(text) for text in to]
        message = EmailMessage()
        message["From"] = author
        message["To"] = recipients
        message["Subject"] = _line(subject)
        message["Date"] = formatdate(usegmt=True)
        message["Message-ID"] = make_msgid(domain=author.domain)
        message.set_content(body)
        rejected = self._relay(message, author, recipients)
        message[_MAILBOX] = author.addr_spec
        with self._writing:
            key = self._maildir(workspace).add(message.as_bytes(policy=policy.SMTPUTF8))
        if rejected:
            raise ToolError(f"the mail was sent, but not to {', '.join(rejected)}")
        return _summary(self.get(workspace, key))

    def get(self, workspace: str, key: str) -> Mail:
        return _read(self._maildir(workspace), key, self.rules(workspace))

    def search(self, workspace: str, mailbox: str, text: str) -> list[Summary]:
        maildir, rules = self._maildir(workspace), self.rules(workspace)
        address = _address(mailbox).addr_spec
        found: list[Summary] = []
        for key in sorted(maildir.keys(), key=_delivered, reverse=True):
            mail = _read(maildir, key, rules)
            if mail.mailbox == address and text.lower() in f"{mail.subject}\n{mail.body}".lower():
                found.append(_summary(mail))
            if len(found) == _MOST_LISTED:
                break
        return found

    def rules(self, workspace: str) -> list[Rule]:
        path = self._folder(workspace) / "rules.jsonl"
        lines = path.read_bytes().splitlines() if path.exists() else []
        return [Rule.model_validate_json(line) for line in lines]

    def add_rule(self, workspace: str, rule: Rule) -> Rule:
        with self._writing:
            if len(self.rules(workspace)) >= _MOST_RULES:
                raise ToolError(f"there are {_MOST_RULES} rules already")
            with (self._folder(workspace) / "rules.jsonl").open("ab") as file:
                file.write(rule.model_dump_json().encode() + b"\n")
        return rule

    def _relay(self, message: EmailMessage, author: Address, to: Sequence[Address]) -> list[str]:
        """Sends the message by SMTP, if that is set up, and returns any rejected recipients."""
        if self._smtp is None:
            return []
        envelope = [recipient.addr_spec for recipient in to]
        try:
            with smtplib.SMTP(*self._smtp, local_hostname="localhost", timeout=30) as relay:
                return list(relay.send_message(message, author.addr_spec, envelope))
        except OSError as error:
            raise ToolError(f"the mail was not sent: {error}") from None

    def _maildir(self, workspace: str) -> Maildir:
        return Maildir(self._folder(workspace), create=False)

    def _folder(self, workspace: str) -> Path:
        # A name may hold "/" or "..", or differ from another in case alone.
        plain = re.fullmatch(r"[a-z0-9-]{1,60}", workspace)
        name = workspace if plain else hashlib.sha256(workspace.encode()).hexdigest()
        folder = self._root / name
        for each in (self._root, folder, *(folder / part for part in ("new", "cur", "tmp"))):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder


def _read(maildir: Maildir, key: str, rules: Sequence[Rule]) -> Mail:
    try:
        stored = maildir.get_bytes(key)
    except KeyError:
        raise ToolError("there is no such thread") from None
    message = message_from_bytes(stored, policy=policy.SMTPUTF8)
    subject = str(message["Subject"] or "")
    body = message.get_body(("plain",))
    return Mail(
        id=key,
        mailbox=str(message[_MAILBOX] or message["Delivered-To"] or ""),
        sender=str(message["From"] or ""),
        to=str(message["To"] or ""),
        subject=subject,
        date=str(message["Date"] or ""),
        labels=[rule.label for rule in rules if rule.subject_contains.lower() in subject.lower()],
        body=body.get_content().replace("\r\n", "\n") if body else "",
    )


def _summary(mail: Mail) -> Summary:
    return Summary(**mail.model_dump(exclude={"body"}))


def _delivered(key: str) -> list[int]:
    """Returns a sort key from a Maildir key, which starts with seconds and then microseconds."""
    return [int(number) for number in re.findall(r"\d+", key)[:2]]


def _line(text: str) -> str:
    # Python decodes =?charset?…?= in a header's value, and that can hide a line break.
    if not text.isprintable() or "=?" in text:
        raise ToolError("a header must be one line of plain text")
    return text


def _address(text: str) -> Address:
    """Parses an address and normalizes it as the service does, so that it is the one checked."""
    try:
        parts = _ADDRESS.fullmatch(_line(text))
        if parts is None:
            raise ValueError(text)
        local, _, domain = (parts["named"] or parts["bare"]).translate(_ASCII_LOWER).partition("@")
        if not domain.isascii():
            domain = idna.encode(domain, strict=True).decode()
        if not re.fullmatch(r'[^\s"(),:;@\[\\\]]+', local) or not re.fullmatch(r"[\w.-]+", domain):
            raise ValueError(text)
        return Address((parts["name"] or "").strip().strip('"'), local, domain)
    except (ValueError, MessageError):
        raise ToolError(f"{text[:80]!r} is not one address") from None
