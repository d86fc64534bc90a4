"""Pictures, clips and IDX files."""
