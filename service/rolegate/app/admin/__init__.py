"""AdminService, with a file for each group of its RPCs."""

from rolegate.app.admin.access import Access
from rolegate.app.admin.grants import Grants
from rolegate.app.admin.groups import Groups
from rolegate.app.admin.members import Members
from rolegate.app.admin.previews import Previews
from rolegate.app.admin.questions import Questions
from rolegate.app.admin.reports import Reports
from rolegate.app.admin.roles import Roles
from rolegate.app.admin.switches import Switches
from rolegate.app.admin.workspaces import Workspaces


class AdminService(
    Workspaces,
    Roles,
    Members,
    Groups,
    Grants,
    Questions,
    Access,
    Previews,
    Switches,
    Reports,
):
    pass
