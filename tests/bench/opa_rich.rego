# For the rich workload. Included roles, shared roles and stored groups are already flattened in the
# data, where a set of permissions is a number with a bit for each. Access is 1 to read, 2 to write.
package gate

default allow := false

allow if {
	[workspace, user, scopes, ends] := data.tokens[crypto.sha256(input.token)]
	workspace == input.workspace
	ends > time.now_ns()
	[needs, access] := data.tools[input.tool]
	[held, addresses] := data.members[workspace][user]
	bits.and(bits.and(held, scopes), needs) == needs
	reaches(addresses, access)
}

allow if {
	[held, addresses] := data.members[input.workspace][input.user]
	[needs, access] := data.tools[input.tool]
	bits.and(held, needs) == needs
	in_scope
	reaches(addresses, access)
}

allow if {
	input.user
	data.tools[input.tool][0] == 0
}

# Asserted groups arrive with the request, so they cannot be flattened.
allow if {
	input.groups
	[_, access] := data.tools[input.tool]
	holders := array.concat(
		[group | group := data.groups[input.workspace][input.groups[_]]],
		[member | member := data.members[input.workspace][input.user]],
	)
	every _, bit in data.requires[input.tool] {
		bits.and(holders[_][0], bit) != 0
	}
	in_scope
	reaches(holders[_][1], access)
}

in_scope if not input.scopes

else if {
	every permission, _ in data.requires[input.tool] {
		permission in input.scopes
	}
}

reaches(_, 0)

reaches(addresses, access) if addresses[input.address] >= access

reaches(addresses, access) if {
	[_, domain] := split(input.address, "@")
	addresses[[concat("@", ["*", domain]), "*"][_]] >= access
}
