"""Work on a finished raster of classes: cleaning it, outlining it and measuring it, in flat memory."""
