# Every step is a look-up by key, so the cost does not grow with the number of workspaces.
package gate

allow := allowed(input)

batch := [allowed(check) | some check in input]

tools contains name if {
	workspace := data.workspaces[input.workspace]
	held := workspace.roles[workspace.members[input.user].role]
	some name, tool in data.tools
	every permission in tool.requires {
		held[permission]
	}
}

tools contains name if some name, _ in data.public

default allowed(_) := false

allowed(check) if data.public[check.tool]

allowed(check) if {
	tool := data.tools[check.tool]
	workspace := data.workspaces[check.workspace]
	member := workspace.members[check.user]
	held := workspace.roles[member.role]
	scopes := object.get(check, "scopes", tool.requires)
	every permission in tool.requires {
		held[permission]
		permission in scopes
	}
	reaches(check, member, tool.access)
}

reaches(_, _, null)

reaches(check, member, "read") if member.addresses[check.address]

reaches(check, member, "write") if member.addresses[check.address] == "write"
