"""The hold controller on fakes and virtual time, through seeded random histories."""
