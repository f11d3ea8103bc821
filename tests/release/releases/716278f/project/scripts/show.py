import answer

print(answer.ANSWER)
