"""Conversations in, events out: chat templates, tool-call formats, and the parser of tool calls and reasoning.

One request passes through these, in order:

    model.py          ChatModel.prepare makes the prompt, the grammar and a parser
    prompt.py         renders the template, after history.py has repaired the messages to fit it
    tool_grammar.py   constrains the reply, if the request forces a call or a format
    reply.py          feeds the detokenizer's text to the parser
    parser.py         tells reasoning, text and calls apart; calls.py reads the calls
    events.py         what every API turns into its own stream

There is one parser for all models. A model's format is data (formats.py), which learning/ derives from its template at
start-up. Some words recur:

    literal           a fixed piece of a format, such as "<tool_call>\\n". Together they are its markup.
    opener, closer    the literals around reasoning, or around a group of calls
    hole              a part of a literal that differs from call to call, such as the call's id
    lead              a literal's start, up to its first hole, by which it is searched for
    marker            a special token within a literal, which is matched by its id
    spelled text      text in which each marker has become one private character (markup.py)
    frame             the markup between the messages of one reply, as in gpt-oss's harmony format
"""
