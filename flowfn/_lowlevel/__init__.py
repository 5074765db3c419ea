"""The one face of the engine. Nothing above this package imports the engine itself."""
