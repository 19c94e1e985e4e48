# ipoibd completes its own command line, which it finds in COMP_LINE.
complete -C ipoibd ipoibd
