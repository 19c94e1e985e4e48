# ipoibd completes its own command line, which it finds in COMP_LINE.
complete --command ipoibd --no-files --arguments '(env COMP_LINE=(commandline --current-process --cut-at-cursor) ipoibd)'
