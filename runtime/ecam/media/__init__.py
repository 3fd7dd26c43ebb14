"""Reading of image, video and DICOM files and live feeds, and writing of overlays."""
