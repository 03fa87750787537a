"""What any of the processes needs: launching, sockets, threads and stack dumps."""
