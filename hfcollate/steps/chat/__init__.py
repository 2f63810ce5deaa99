"""Chats to labelled rows, with the user's template as it is.

cells, messages    a column's cells as messages
control            control tokens that were typed in a message
template, sandbox  rendering
probes, turns      how the template opens and ends an assistant's turn, learnt from small probes
outline, skeleton  a second render with stand-ins for the texts, which shows where each answer is
labeller           all of those for one chat: its text, and its targets as ranges of characters
spelling, offsets  characters to tokens
labels             tokens to labels
step               `TokenizeChat`
"""


class ChatError(ValueError):
    """Why one chat can't be labelled, and the remedy. The step adds the row."""
