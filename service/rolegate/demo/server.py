"""The mail tools. They leave all access control to `protect` and `current_call`."""

import secrets
from pathlib import Path
from typing import Annotated, Any

from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations
from pydantic import Field

from rolegate.client.interface import PolicyClient
from rolegate.demo.mail import (
    AUDIENCES,
    TEMPLATES,
    Mail,
    MailStore,
    Rule,
    Summary,
    Template,
    fill,
    subscribers,
)
from rolegate.mcp import current_call, protect
from rolegate.v1.admin_pb2 import Member

Sender = Annotated[str, Field(validation_alias="from", description="One of your addresses.")]
Recipients = Annotated[list[str], Field(min_length=1, max_length=100)]
Line = Annotated[str, Field(max_length=500)]
Roles = Annotated[list[Line], Field(min_length=1, max_length=100)]
Body = Annotated[str, Field(max_length=1_000_000)]
Audience = Annotated[str, Field(description=f"One of {', '.join(AUDIENCES)}.")]

READS = ToolAnnotations(read_only_hint=True)


def mail_server(
    client: PolicyClient,
    maildir: Path,
    *,
    smtp: tuple[str, int] | None = None,
    user: str | None = None,
    workspace: str = "",
    console_url: str = "",
    offers: bool = False,
    **settings: Any,
) -> MCPServer[Any]:
    """Builds the guarded server. It stores mail in `maildir`, and sends it to `smtp` if given.

    `user` and `workspace` are passed to `protect`, and `settings` to `MCPServer`. To serve HTTP,
    pass `auth` with either `token_verifier` or `auth_server_provider`. The tools that manage
    members need a client with the account token. Invitations link to the console at `console_url`.
    `offers` adds sendVoucher and sendCampaign, which only the catalog of `rolegate demo` has.
    """
    server: MCPServer[Any] = MCPServer("rolegate-mail", **settings)
    protect(server, client, user=user, workspace=workspace)
    store = MailStore(maildir, smtp)

    @server.tool(name="sendEmail")
    def send_email(sender: Sender, to: Recipients, subject: Line, body: Body) -> Summary:
        """Send an email."""
        return store.send(current_call().workspace, sender, to, subject, body)

    @server.tool(name="sendWithTemplate")
    def send_with_template(
        sender: Sender, to: Recipients, template: Line, values: dict[str, Line]
    ) -> Summary:
        """Send an email made from a template, with `values` in its $placeholders."""
        return store.send(current_call().workspace, sender, to, *fill(template, values))

    @server.tool(name="createRule")
    def create_rule(subject_contains: Line, label: Line) -> Rule:
        """Label every thread whose subject contains some text."""
        rule = Rule(subject_contains=subject_contains, label=label, author=current_call().user)
        return store.add_rule(current_call().workspace, rule)

    @server.tool(name="listThreads", annotations=READS)
    def list_threads(mailbox: str) -> list[Summary]:
        """The newest threads of one address."""
        return store.search(current_call().workspace, mailbox, "")

    @server.tool(name="searchEmails", annotations=READS)
    def search_emails(mailbox: str, query: Line) -> list[Summary]:
        """The newest threads of one address whose subject or body contains `query`."""
        return store.search(current_call().workspace, mailbox, query)

    @server.tool(name="getThread", annotations=READS)
    def get_thread(id: str) -> Mail:
        """Read a thread."""
        call = current_call()
        mail = store.get(call.workspace, id)
        call.require_blocking(mail.mailbox, "read")  # only the handler knows whose thread it is
        return mail

    @server.tool(name="listTemplates", annotations=READS)
    def list_templates() -> list[Template]:
        """The templates that sendWithTemplate takes."""
        return list(TEMPLATES.values())

    @server.tool(name="listRules", annotations=READS)
    def list_rules() -> list[Rule]:
        """The rules that label threads."""
        return store.rules(current_call().workspace)

    @server.tool(name="listMembers", annotations=READS)
    async def list_members() -> dict[str, list[str]]:
        """Each member of the mailbox, with their roles."""
        return {member.user: _roles(member) for member in await current_call().admin.members()}

    @server.tool(name="inviteMember")
    async def invite_member(user: Line, roles: Roles) -> str:
        """Invite someone to join with these roles, or give a member exactly these roles."""
        admin = current_call().admin
        if not await admin.members(user):
            secret = (await admin.invite(roles, user=user)).secret
            link = f"{console_url}/join#{secret}" if console_url else secret
            return f"They join when they accept. Send them this invitation: {link}"
        changed = await admin.set_member(user, roles)
        return "Done." if changed else "They have those roles already."

    @server.tool(name="removeMember")
    async def remove_member(user: Line) -> str:
        """Take someone out of the mailbox, with their addresses, keys and apps."""
        changed = await current_call().admin.remove_member(user)
        return "Done." if changed else "They are not a member."

    if offers:
        _add_offers(server, store)
    return server


def _add_offers(server: MCPServer[Any], store: MailStore) -> None:
    @server.tool(name="sendVoucher")
    def send_voucher(sender: Sender, to: Line, amount: Annotated[int, Field(gt=0)]) -> Summary:
        """Send a customer a voucher for an amount in euros."""
        subject, body = f"Your voucher for {amount} euros", f"Its code is {secrets.token_hex(4)}."
        return store.send(current_call().workspace, sender, [to], subject, body)

    @server.tool(name="sendCampaign")
    def send_campaign(
        sender: Sender, audience: Audience, subject: Line, body: Body
    ) -> list[Summary]:
        """Send an email to each subscriber in an audience."""
        place = current_call().workspace
        return [store.send(place, sender, [to], subject, body) for to in subscribers(audience)]


def _roles(member: Member) -> list[str]:
    timed = (held.role for held in member.timed_roles)
    return sorted({*member.roles, *timed, *(r for group in member.groups for r in group.roles)})
