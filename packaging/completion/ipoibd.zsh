#compdef ipoibd
# ipoibd completes its own command line, which it finds in COMP_LINE.
compadd -- ${(f)"$(COMP_LINE="${words[1,CURRENT-1]} $PREFIX" ipoibd)"}
