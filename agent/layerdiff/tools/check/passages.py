"""The text that prompts are cut from: prose in several languages and scripts, code and data."""

PASSAGES = (
    "The ferry left the harbour twenty minutes late, because a lorry full of apples had stalled on "
    "the ramp. Nobody complained. The regular passengers knew that the captain would make up the "
    "time once he was past the lighthouse, and the tourists were busy feeding the gulls.",
    "To make a good loaf, weigh the flour instead of measuring it by the cup. Mix it with water, "
    "salt and a spoonful of starter, then leave it alone for an hour. Fold the dough four times "
    "during the afternoon, and bake it the next morning in a very hot covered pot.",
    "A glacier moves because ice under pressure behaves like a thick liquid. The middle travels "
    "faster than the edges, which drag against the valley walls, so a straight row of stakes "
    "driven across it in spring has bent into a curve by the time the snow returns.",
    "Dear Ms Okafor, thank you for your letter of 14 March. We have looked into the delay and "
    "found that your parcel was sent to the wrong depot. A replacement will reach you by Friday, "
    "and we have refunded the postage of $12.40 to the card that you used.",
    "Question: A train covers 180 km in 2.5 hours. How long does it need for 300 km at the same "
    "speed? Answer: Its speed is 180 / 2.5 = 72 km/h, so it needs 300 / 72 hours, which is 4 hours "
    "and 10 minutes. We can check this by noting that 72 × 25 / 6 = 300.",
    '"You kept the key all these years?" she asked. He shrugged and turned it over in his palm. '
    '"I kept meaning to bring it back," he said, "but then they pulled the house down, and it '
    'seemed rude to throw away the only part of it that was left."',
    "Le marché ouvre à sept heures, mais les meilleurs fromages sont déjà réservés la veille. Ma "
    "voisine y va tous les samedis avec un panier d'osier, discute longuement du prix des poireaux "
    "et rentre toujours avec des fleurs qu'elle n'avait pas prévu d'acheter.",
    "Wer im Winter mit dem Fahrrad zur Arbeit fährt, braucht gutes Licht und warme Handschuhe. Die "
    "Straßen werden meistens früh geräumt, doch auf den Brücken bleibt es glatt, und deshalb "
    "schiebe ich dort lieber, auch wenn es fünf Minuten länger dauert.",
    "La biblioteca del pueblo cierra a mediodía, cuando el calor ya no deja pensar. Por la tarde "
    "vuelven los niños, que piden siempre los mismos cuentos, y un señor mayor que lee el "
    "periódico de ayer porque dice que así las noticias le asustan menos.",
    "Осенью мы ездили к бабушке собирать яблоки. Сад был старый, лестница скрипела, и половина "
    "урожая доставалась осам. Вечером все пили чай на веранде и спорили, сколько банок варенья "
    "нужно сварить, чтобы хватило до весны.",
    "周末的早晨，公园里已经有很多人了。老人们在湖边打太极拳，孩子们追着风筝跑。"
    "我找了一张长椅坐下，打开刚买的书，可是只读了两页，就被旁边下棋的人吸引过去了。",
    "駅前の小さな喫茶店は、朝六時から開いています。店主は無口ですが、常連の好みをすべて覚えていて、"
    "席に着くころにはもうコーヒーができています。雨の日には、傘を貸してくれることもあります。",
    "في الصباح الباكر يخرج الصيادون إلى البحر قبل أن تشرق الشمس. وعندما يعودون عند الظهر، "
    "ينتظرهم الناس على الشاطئ لشراء السمك الطازج، ويلعب الأطفال بين القوارب.",
    "def merge(left, right):\n    result = []\n    while left and right:\n"
    "        smaller = left if left[0] <= right[0] else right\n"
    "        result.append(smaller.pop(0))\n    return result + left + right\n\n\n"
    "assert merge([1, 4, 9], [2, 3]) == [1, 2, 3, 4, 9]",
    "SELECT c.name, COUNT(*) AS orders, SUM(o.total) AS spent\nFROM customers AS c\n"
    "JOIN orders AS o ON o.customer_id = c.id\nWHERE o.placed_at >= '2024-01-01'\n"
    "GROUP BY c.name\nHAVING COUNT(*) > 3\nORDER BY spent DESC\nLIMIT 20;",
    "static size_t count_words(const char *text) {\n\tsize_t words = 0;\n"
    "\tfor (int inside = 0; *text; text++) {\n\t\tint letter = !isspace((unsigned char)*text);\n"
    "\t\twords += letter && !inside;\n\t\tinside = letter;\n\t}\n\treturn words;\n}",
    '{"station": "north ridge", "readings": [{"hour": 6, "celsius": -3.5, "sky": "clear ☀"}, '
    '{"hour": 12, "celsius": 4.25, "sky": "cloud"}, {"hour": 18, "celsius": null, '
    '"sky": "snow ❄"}], "checked": true}',
)
