"""Harmony's control tokens. A message is `<|start|>HEADER<|message|>TEXT<|end|>`."""

START = "<|start|>"
CHANNEL = "<|channel|>"  # in a header, before analysis, commentary or final
CONSTRAIN = "<|constrain|>"  # in a header, before the type of the text
MESSAGE = "<|message|>"
END = "<|end|>"
CALL = "<|call|>"  # ends a message that calls a function, and the reply
RETURN = "<|return|>"  # ends the answer, and the reply
END_OF_TEXT = "<|endoftext|>"

MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN, END_OF_TEXT)
REPLY_ENDS = (RETURN, CALL, END_OF_TEXT)

FUNCTIONS = "functions."  # before a function's name, where it sends or receives a message
TO_FUNCTION = f" to={FUNCTIONS}"
