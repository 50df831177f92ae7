"""Commands of the control socket that serve one `fabricctl` command or one SDK call each."""
