"""How the text that a model writes for its own calibration begins.

Each kind of text drives other channels to their extremes, and what calibration never saw is rounded carelessly.
"""

from __future__ import annotations

from itertools import chain, zip_longest

from trtkit.runtime.text.prompts import Prompt

_PROSE = (
    "The first canals in Europe were dug",
    "By the time the rain stopped, Tomas had already",
    "Quarterly revenue rose 8.4% to $2.1 billion, the",
    "In this paper, we propose a",
    "Common side effects include",
    "7.2 Termination. Either party may",
    "lol ok but has anyone actually tried",
    "Ingrid Halvorsen (born 4 May 1961) is a Norwegian actress and director. She first appeared in",
    "On 17 August 1916, the 3rd Battalion (Lt. Col. Ashworth) was ordered to",
    '"You never told me," said Mrs. Pell, putting down her cup. "Not once in',
    "The album's second single, released in March 2004, peaked at number",
    "Rovers led 2\u20131 at half-time, but in the 67th minute",
    "The marsh warbler (Acrocephalus palustris) is a small",
    "WASHINGTON \u2014 Senators from both parties said on Friday that",
    "I bought this blender three weeks ago and honestly",
    "And it came to pass, in the days when the kings of the south",
    "The village lies 12 km (7.5 mi) north-east of the county town. Its church, rebuilt in 1384,",
    "INTERVIEWER: So, um, how did you first get into it?\nGUEST: Well, you know, I",
    "Kant's objection to this argument is that",
    "In the third episode of the season, Marco discovers that",
    "The appellant contends that the trial court erred in",
    "The storm formed on September 9 off the coast of",
    "O wind that walks the barley down,\nAnd",
    "Samples were centrifuged at 4,000 g for 10 min, and the supernatant was",
    "Dear Ms. Okafor,\n\nFurther to our call,",
    "The game's combat system, which reviewers compared to",
    "Tang dynasty poets such as",
    "Ok so this is going to be a long post. Last summer my roommate",
)
_CODE = (
    "import os\nimport re\n\n\ndef parse(path):\n",
    "#include <stdlib.h>\n\nstruct node",
    "import React, { useState } from 'react';\n\nexport function",
    "SELECT o.id, c.name, SUM(",
    "    def _flush(self, force=False):\n        if self._closed:\n            raise",
    "package org.example.store;\n\nimport java.util.*;\n\npublic class",
    '#!/bin/bash\nset -e\n\nfor file in "$@"; do',
    "use std::collections::HashMap;\n\nimpl<T> ",
    'class Lexer:\n    """Splits a string into tokens.\n\n    The',
    "func (s *Server) handle(w http.ResponseWriter, r *http.Request) {\n",
    "template <typename T>\nclass Ring {\n public:\n",
    "import numpy as np\nimport pandas as pd\n\n# Load the",
    "/*\n * Copyright (c) 2011 The Authors.\n *\n * Permission is",
    "        except OSError as error:\n            # The file may have been",
)
_LANGUAGES = (
    "L'abbaye fut fondée au XIIe siècle par les comtes de la région. Après la guerre,",
    "长江是中国最长的河流\uff0c它的源头在",
    "Das Dorf gehört zum Landkreis und wurde im Jahr 1240 erstmals urkundlich erwähnt. Während",
    "El gobierno anunció ayer nuevas medidas para frenar la subida de los precios, aunque",
    "Вечером мы вышли из дома и долго шли вдоль реки. Никто не знал, что",
    "Nel corso del Settecento la città conobbe un periodo di grande sviluppo, grazie",
    "東京から電車で二時間ほどの小さな町に、",
    "A pesquisa foi realizada com alunos de escolas públicas, e os resultados mostram que",
    "Het onderzoek laat zien dat steeds meer mensen in de grote steden",
    "대한민국의 수도인 서울은 오랜 역사를 가진 도시로,",
    "W drugiej połowie XIX wieku miasto zaczęło się szybko rozwijać, ponieważ",
    "تعتبر اللغة العربية من أكثر اللغات انتشارا في العالم، حيث",
    "« Je ne sais pas », dit-elle en refermant la porte. Il n'avait jamais",
    "Türkiye'nin en büyük şehri olan İstanbul, tarih boyunca",
    "Ich habe gestern versucht, das Gerät neu einzurichten, aber leider funktioniert",
    "भारत एक विशाल देश है जिसमें अनेक",
    "Cuando era niña, mi abuela me contaba que en el pueblo había",
    "Việt Nam là một quốc gia nằm ở khu vực Đông Nam Á, có",
    "Under sommaren åker många svenskar ut till sina stugor, där de",
    "Pemerintah daerah akan membangun jalan baru yang menghubungkan",
    "Η Αθήνα είναι η πρωτεύουσα της Ελλάδας και",  # noqa: RUF001
    "昨天下午\uff0c记者从市政府了解到\uff0c今年",
    "Kaupunki sijaitsee järven rannalla, ja sen asukasluku on",
    "Praha je hlavní město České republiky a zároveň její",
)
_FORMATS = (
    "Lemma 2. Every finite group of prime order is cyclic.\nProof.",
    '[{"sku": "B-2209", "title": "',
    "Packing list:\n- 2 wool jumpers\n-",
    "| Team | Played | Points |\n|---|---|---|\n| Leeds |",
    '<!DOCTYPE html>\n<html lang="en">\n<head>',
    "\\begin{equation}\n\\int_0^\\infty",
    "2021-03-04 11:02:17,331 WARN  [pool-2] Connection to",
    "Question: A shop sells pens at $1.20 each and pads at $3.50. If",
    "version: '3'\nservices:\n  db:\n",
    "References\n[1] Abe, K., Novak, J. (1998).",
    "## Installation\n\nRun `",
    "date,region,units,price\n2019-01-07,",
    "Which of the following is true of enzymes?\nA.",
    "NOTICE TO ALL RESIDENTS: THE",
    "Solve for x: 3x^2 - 14x + 8 = 0.\n\nStep 1:",
    "OPTIONS\n       -r, --recursive\n",
    "just landed in Tokyo!!! 🎉😍 #travel @",
    "From: p.lindqvist\nSubject: Re: meeting\n\n> I think we should",
)
_REQUESTS = (
    "Why is the sky blue?",
    "Write a Python class for a bank account, with docstrings.",
    "A tank fills in 6 hours and drains in 9. How long does it take with the drain open? Show each step.",
    "Tell me a bedtime story about a fox.",
    "¿Qué debo saber antes de adoptar un perro?",
    "Write a cover letter for a job as a nurse.",
    "List the pros and cons of solar and wind power.",
    "おすすめの本を教えてください。",
    "Make me a weekly plan to train for a 10 km race.",
    "git says 'fatal: refusing to merge unrelated histories'. What now?",
    "Write a song about leaving home.",
    "How did the Ottoman Empire end?",
    "Почему зимой дни короче, чем летом?",
    "Extract the names and dates as JSON: 'Ana met Dr. Wu on 3 June, and Ben a week later.'",
    "My best friend has stopped answering me. Any advice?",
    "Should voting be compulsory? Give your reasons.",
    "hi! what can you do?",
    "Name ten famous musicians, and what each is known for.",
    "Rewrite this more politely: 'Your report is late again, and it is full of mistakes.'",
    "How do I make a vegetable curry for six?",
    "Pretend that you are a pirate captain, and interview me for a job.",
    "Translate into French: 'The museum is closed on Mondays.' Then explain the grammar.",
    "What is the difference between a stock and a bond?",
    "Write a JavaScript function that debounces another.",
    "My bicycle's chain keeps slipping. How can I fix it?",
    "Who won the World Cup in 1998, and what happened in the final?",
    "What is the derivative of x^3 ln(x)?",
    "Suggest five names and a slogan for a bakery.",
)


def seed_prompts() -> list[Prompt]:
    """The kinds take turns, so that a few are as varied as many. Every fourth is a chat."""
    openings = [text for text in chain.from_iterable(zip_longest(_PROSE, _CODE, _LANGUAGES, _FORMATS)) if text]
    prompts: list[Prompt] = []
    for index, request in enumerate(_REQUESTS):
        prompts += [*openings[3 * index : 3 * index + 3], {"messages": [{"role": "user", "content": request}]}]
    return prompts
