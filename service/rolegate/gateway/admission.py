"""Once SCIM provisions a workspace, the gateway admits only the people whom SCIM has listed.

Otherwise anyone at the provider whose token names a group with a role would get in, although the
company never assigned them, and so would never deactivate them either.
"""

from rolegate.client import InvalidRequest
from rolegate.client.interface import AccountClient
from rolegate.mcp._failures import Refused, refused
from rolegate.v1.profile_pb2 import GetProvisioningRequest


async def admission_refusal(client: AccountClient, user: str, workspace: str) -> Refused | None:
    """Returns why the user may not enter the workspace, if so. Raises RolegateError."""
    request = GetProvisioningRequest(workspace=workspace, user=user)
    try:
        found = await client.call(client.accounts.GetProvisioning, request)
    except InvalidRequest as error:
        return refused("not_a_member", str(error))
    if found.workspace_provisioned and not found.user_provisioned:
        return refused("not_provisioned", "your identity provider has not given you access here")
    return None
