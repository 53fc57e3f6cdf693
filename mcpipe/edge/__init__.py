"""Where the protocol's eras meet the one interior. Nothing further in names a revision."""
