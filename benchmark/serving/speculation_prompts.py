"""The prompts of speculation.py. `banyan train-draft` has none of them among its seeds."""

VARIED = """
Why does bread go stale faster in the fridge than on the counter?
How do vaccines teach the immune system to recognise a virus?
What caused the fall of Constantinople in 1453?
Where do tides come from, and why are there two each day?
My landlord has not returned my deposit after six weeks. What are my options?
Is it better to rent or to lease a piano for a child who has just started lessons?
Tell me how a bill becomes an act of parliament in Britain.
What is the difference between a volcano's magma and its lava?
Who was Ada Lovelace, and why is she remembered?
How does a noise-cancelling headset work?
Why do leaves change colour in autumn?
Could you walk me through how a mortgage's interest is worked out?
What makes a sonnet different from a haiku?
I keep waking at four in the morning. Any thoughts on why, and what might help?
Do octopuses really have three hearts? Say more about their bodies.
How did the printing press change Europe?
Write a Python function that merges overlapping intervals, and explain it.
Show me a JavaScript debounce helper with an example of its use.
I need a SQL query for the three best-paid employees in each department.
Implement binary search in C, with comments.
Write a shell script that renames every .jpeg file in a folder to .jpg.
Build a small Python class for a bank account with deposits and withdrawals.
Explain recursion to a beginner, using the Towers of Hanoi.
What does git rebase do, and when should I avoid it?
Write unit tests for a function is_leap_year(year).
Make a simple HTML page with a sign-up form.
Convert Roman numerals to integers in Java.
How does a hash table deal with collisions?
A train covers 180 km in 2.5 hours. How long will it need for 450 km? Show your work.
Differentiate x^3 * sin(x), step by step.
Mia has three times as many stamps as Leo. Together they have 96. How many has each?
Why is the square root of two irrational?
A jacket costs $80 after a 20% discount. What did it cost before? Explain.
Two dice are rolled. How likely is a total of at least ten?
Work out the area and the circumference of a circle of radius 7 cm.
Sum the integers from 1 to 200, and explain the trick.
Tell a bedtime story about a lighthouse keeper who is afraid of the dark.
Compose a poem on the first snow in a harbour town.
Draft a message asking my manager for two weeks of unpaid leave.
Write a toast for my sister's fortieth birthday.
Invent a product description for a folding electric kettle.
Open a mystery novel that is set on a night ferry.
Draft a cover letter for a junior librarian's post.
Argue in two paragraphs that museums should be free.
Write a complaint to an airline that lost my cello.
Imagine an interview with the last beekeeper on Mars.
Name seven things to pack for a winter hike, with a reason for each.
Plan three days in Lisbon on a small budget.
Give me a recipe for lentil soup.
Brainstorm names for a bicycle repair cafe, and say what each suggests.
How do I change a flat tyre? Number the steps.
Set out a four-week programme for running five kilometres.
Which questions should I ask before buying a used laptop?
Compare tea and coffee on taste, caffeine and cost.
Suggest rainy-day activities for a six-year-old.
Make a checklist for hosting a conference of fifty people.
Put this more politely, and explain your changes: "Send me the report now, you are late again."
Turn these notes into a paragraph: sales up 8%, new depot in Leeds, two drivers hired, fuel costs worrying.
Explain the saying "a stitch in time saves nine", with two examples.
Retell Romeo and Juliet as a news report.
Expand this into a full announcement: the pool closes on Monday for repairs.
Translate into French, and comment on the tenses: "We had just sat down when the lights went out."
Give feedback on this thesis statement: "Homework is bad and should stop."
Act as a tour guide, and introduce the Great Barrier Reef.
""".strip().splitlines()

_CODE = '''def summarise(orders):
    """Returns the count, the total and the largest of the paid orders."""
    count = 0
    total = 0.0
    largest = None
    for order in orders:
        if order["status"] != "paid":
            continue
        count += 1
        total += order["amount"]
        if largest is None or order["amount"] > largest["amount"]:
            largest = order
    return {"count": count, "total": round(total, 2), "largest": largest}
'''
_NOTICE = """The village hall will be closed from Monday to Thursday while the roof is repaired. During that time the \
chess club will meet in the library, and the choir will rehearse in the school gym. Anyone who has booked the hall for \
a private event should call the caretaker, who will offer another date or a full refund. The car park stays open, but \
the spaces nearest the door are reserved for the builders. We are sorry for the trouble, and we look forward to \
welcoming everyone back on Friday."""

EDITING = [
    *(
        f"{change} Reply with the whole function.\n\n```python\n{_CODE}```"
        for change in (
            "Rename the variable `total` to `revenue`.",
            "Count the orders whose status is `shipped` instead.",
            "Add type hints.",
            "Round the total to one decimal place.",
        )
    ),
    *(
        f"{change} Keep all other words, and reply with the whole text.\n\n{_NOTICE}"
        for change in (
            "Replace `village hall` with `community centre`.",
            "Change Thursday to Wednesday.",
            "Replace the chess club with the book club.",
            "Use American spelling.",
        )
    ),
]
