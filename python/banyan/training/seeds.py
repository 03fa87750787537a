"""Beginnings of texts, for a model to finish. Left to itself, it would ask the same few things again and again."""

import random

TOPICS = """
ancient Egypt, the Roman Empire, the Middle Ages, the Industrial Revolution, the Cold War, Chinese history, democracy,
taxes, inflation, banking, investing, a small business, marketing, customer service, job interviews, leadership,
teamwork, time management, schools, learning a language, grammar, novels, poetry, theatre, films, jazz, painting,
photography, architecture, philosophy, ethics, religion, mythology, psychology, memory, friendship, parenting, weddings,
pets, birds, insects, whales, forests, deserts, rivers, mountains, the weather, climate change, recycling, farming,
gardening, cooking, nutrition, exercise, stress, medicine, the heart, the brain, genetics, evolution, cells, chemistry,
atoms, electricity, magnets, gravity, light, the planets, stars, space travel, geometry, algebra, calculus, statistics,
probability, robots, machine learning, the internet, databases, operating systems, computer security, phones, privacy,
social media, video games, chess, football, basketball, swimming, camping, cars, trains, aeroplanes, ships, cities,
travel in Europe, travel in Asia, Africa, South America, Australia, the law, journalism, charity, fashion, shopping,
home repairs, moving house, holidays, a restaurant, a hospital, a detective, a dragon, a journey, childhood, the future
"""
LANGUAGES = "Python, Python, Python, Python, JavaScript, Java, C++, C, Go, Rust, TypeScript, SQL, Bash"
THINGS = """
a list of integers, a string, a dictionary, a matrix, a binary tree, a linked list, a graph, a text file, a CSV file,
two arrays, a date, a sentence, a number, a JSON object, a URL, a queue, a list of words, a table of orders
"""
OPENERS = """
What
Why
How
Can you
I
Explain
Describe
Write a
Give me
Hi
I have a question about {topic}. What
I have a question about {topic}. Why
I am learning about {topic}. How
I am curious about {topic}. Can you explain
On the subject of {topic}, what is the difference between
Thinking about {topic}, what are the
When it comes to {topic}, is it true that
Regarding {topic}, who
Explain the role of {topic} in
Explain in simple terms how {topic}
Describe the relationship between {topic} and
Compare {topic} with
What are the main
What are the pros and cons of
How does {topic} affect
Tell me about {topic} and
I need advice about {topic}. I
I'm having trouble with {topic}. My
What should I do if
How can I
List {count} facts about {topic}
List {count} ways to
Give me {count} tips on {topic}
Suggest {count} ideas for
Give me step-by-step instructions for
Create a plan for
Make an outline for a talk on {topic}
Write a short story about {topic} and
Write a story in which
Write a poem about {topic}
Write an email about {topic} to
Write a letter to
Write a blog post about {topic}
Write a short essay on {topic}
Write a dialogue about {topic} between
Write an advertisement for
You are an expert on {topic}.
Pretend that you are a
Rewrite this note about {topic} in a formal tone: "
Make this paragraph about {topic} shorter and clearer: "
Correct the grammar of this text about {topic}: "
Summarize this passage about {topic}: "
Write a {language} function that
Write a {language} function that takes {thing} and
Write a {language} program that
Given {thing}, write {language} code to
Implement a class in {language} for
In {language}, how do I
In {language}, what is the difference between
What is wrong with this {language} code? ```
Explain what this {language} code does: ```
Solve for x: {count}
Solve this step by step. A
Here is a word problem about {topic}. If {number}
A shop sells {number}
Calculate the
Find the value of
What is the probability that
Prove that
"""
PLAIN_OPENERS = """
An introduction to {topic}. The
A short history of {topic}. In
Questions and answers about {topic}. Q:
{count} things to know about {topic}: 1.
A story about {topic}. Once
Today's news on {topic}:
Dear colleague, I am writing about {topic}
Exercise {number}. Calculate
The following {language} code takes {thing} and
"""


def opener(rng: random.Random, chat: bool) -> str:
    """The beginning of a user's turn, or else of a document."""
    lists = {"topic": TOPICS, "language": LANGUAGES, "thing": THINGS}
    words = {name: rng.choice(listed.split(",")).strip() for name, listed in lists.items()}
    pattern = rng.choice((OPENERS if chat else PLAIN_OPENERS).strip().splitlines())
    return pattern.format(count=rng.randint(3, 9), number=rng.randint(10, 200), **words)
