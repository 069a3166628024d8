"""Files that were never closed are flushed when the script returns."""

from _training import train

text, binary = open("loss.txt", "w"), open("weights.bin", "wb")
train()
text.write("0.25\n")
binary.write(bytes(range(200)))
