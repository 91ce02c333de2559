"""What every part needs: files, settings, progress, devices, and manners towards the host program."""
