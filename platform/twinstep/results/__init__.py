"""Reads run folders, which may be live, dead or damaged. Nothing here changes one."""
