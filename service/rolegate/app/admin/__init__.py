"""AdminService, with a file for each group of its RPCs."""

from rolegate.app.admin.grants import Grants
from rolegate.app.admin.groups import Groups
from rolegate.app.admin.members import Members
from rolegate.app.admin.reports import Reports
from rolegate.app.admin.roles import Roles
from rolegate.app.admin.switches import Switches


class AdminService(Roles, Members, Groups, Grants, Switches, Reports):
    pass
