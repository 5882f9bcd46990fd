"""The limits that the docs promise."""

from rolegate.common import selectors

REQUEST_BYTES = 1024 * 1024
BATCH_CHECKS = 1000
ADDRESSES = 100
ADDRESS_TEXT = 1000
UNICODE_DOMAINS = 2500  # characters, of the different ones in a check
OBJECTS = selectors.MOST_VALUES
OBJECT_TEXT = selectors.LONGEST_VALUE
RESOLVED_OBJECTS = 100
GROUPS = 1000
SIGN_IN_DAYS = 31  # for which the groups of a sign-in can be recorded
EMAIL_BYTES = 254
NAMED_PEOPLE = 1000  # in one request to list them
SCOPES = 1000
NAME = 255
URI = 2000
FILE_BYTES = 256 * 1024 * 1024
FIRST_GRANTS = 100  # of a new workspace's owner
MEMBER_CHANGES = 1000  # in one request
# These four limit requests with `on_behalf_of`, since one customer's change makes the others wait.
DELEGATED_EDIT = 50_000  # rules that one change adds and removes
DELEGATED_LIST = 1000
CUSTOM_ROLES = 200
CUSTOM_ROLE_LINES = 5000
APP_WORKSPACES = 100
CREDENTIALS = 1000
VAULT_ITEM_BYTES = 32 * 1024
VAULT_USER_BYTES = 2 * 1024 * 1024  # so that a list of their items fits in one message
VAULT_LAPSE_DAYS = 30  # for which items outlast the groups of their owner's last sign-in
# Casbin follows nine links, and the first is the one from a user to their role.
ROLE_INCLUSIONS = 8
ROLE_INCLUSIONS_WITH_GROUPS = 7  # one more link leads from the user to their group
