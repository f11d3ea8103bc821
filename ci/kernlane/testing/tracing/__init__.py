"""Record what each test depends on. `kernlane.selection` reads the record."""
