"""A store of archives: its files, the catalogues of runs, and finding and deleting a workspace's archives."""
