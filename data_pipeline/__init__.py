"""The offline writers: recording Doom, fetching OpenCS2, checking recordings and preparing training sets."""
