"""The demo's sendEmail, on FastMCP. As a program: SERVICE MAILDIR SMTP_PORT, for mina on stdio."""

import os
import sys
from pathlib import Path

from fastmcp import FastMCP

from rolegate.client import AsyncClient
from rolegate.demo.mail import MailStore, Summary
from rolegate.demo.server import Sender
from rolegate.mcp import current_call, protect


def fast_mail_server(client, maildir, smtp, auth=None, **guard):
    server = FastMCP("mail", auth=auth)
    protect(server, client, **guard)
    post = MailStore(maildir, smtp)

    @server.tool(name="sendEmail")
    def send_email(sender: Sender, to: list[str], subject: str, body: str) -> Summary:
        return post.send(current_call().workspace, sender, to, subject, body)

    return server


if __name__ == "__main__":
    service, maildir, port = sys.argv[1:]
    smtp = ("127.0.0.1", int(port))
    client = AsyncClient(service, token=os.environ["ROLEGATE_FRONTEND_TOKEN"], timeout=20)
    mail = fast_mail_server(client, Path(maildir), smtp, user="mina")
    mail.run(show_banner=False)
