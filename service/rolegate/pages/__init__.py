"""What the consent pages and the console share: templates, headers, sign-in and CSRF."""
