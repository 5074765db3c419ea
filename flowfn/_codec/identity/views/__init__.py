"""The views of libraries' objects: what each counts by. `identity.libraries` assigns them."""
