"""The data model that every format is read into. It knows no format and no command."""
