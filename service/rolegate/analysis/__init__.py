"""Questions that admins ask of a policy: explain, diff, who-can, expectations and lint."""
