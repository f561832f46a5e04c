"""What the image viewer of static/viewer.js asks for: a study's series, their frames, and contours."""
