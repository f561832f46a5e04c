"""The words that the rule labeler knows. Every pattern matches whole words, and looks a bounded way ahead."""

# An abnormality outside the 13 labels only takes away No Finding. Signs of age, such as osteophytes, do not.
OTHER = "Other"
CHRONIC = "Chronic"  # or nonspecific. It does so only under the strict rules

_HEART = r"heart|cardiac(?: silhouette| shadow| contours?| size| outline)?|cardiothoracic ratio"
_MEDIASTINUM = r"mediastinum|(?:cardio ?)?mediastinal (?:silhouettes?|contours?|shadow|width)|cardiomediastinum"
_BIG = r"enlarged|enlargement|enlarging|widened|widening|wide|prominence|dilated"
_BIG_AFTER = (
    rf"(?:{_BIG}|large|prominent|increased|borderline)(?! (?:\w+ ){{0,2}}(?:effusions?|\w*pneumothorax|hiat\w+"
    r"|interstitial|aorta|arter\w+|hil\w+|markings|opacit\w+|ventricular|vascula\w+|mass|lung)\b)"
)
_LINK = (
    r"(?:(?:is|are|was|has|in|size|silhouette|appears?|remains?|again|still|now|to|be|stable|unchanged|and|but|mild"
    r"|moderate|\w+ly|somewhat|borderline|xxxx|not|no longer|may|at least|very|:) ){0,6}"
)
_ROUND = r"(?:(?:reticulo)?nodular(?: like)?|rounded|round|ovoid|mass ?like|spiculated)"
_PATCHY = r"(?:patchy|streaky|hazy|linear|basilar|bibasilar|parenchymal|perihilar|midlung|air ?space|ground glass)"
_SOUND = r"(?:\w+ly |quite )?(?:within )?(?:normal|clear|intact|unremarkable)(?! (?:of|for|if|whether)\b)"
_MARKINGS = r"(?:peripheral )?(?:lung|pulmonary) markings"

# Where two patterns begin at one word, the earlier wins. None: it only looks like a finding.
FINDINGS: list[tuple[str | None, str]] = [
    (OTHER, r"(?:pericardial|joint) effusions?|(?:soft tissue|subcutaneous|wall) o?edema|mass effect|breast mass"),
    (None, r"(?:fracture|suture|staple|skin fold|mid|axillary|clavicular) lines?|in line|body mass|fracture fixation"),
    ("Edema", r"(?:kerley(?: b)?|septal) lines|(?:heart|cardiac) failure|chf|(?:fluid|volume) overload"),
    ("Edema", r"o?edema(?:tous)?|congestion|cephali[sz]ation"),
    ("Cardiomegaly", rf"cardiomegaly|(?<!normal )(?:{_HEART}) {_LINK}{_BIG_AFTER}"),
    ("Cardiomegaly", rf"(?:{_BIG}|large|borderline) (?:(?:of|the|in|size|right|left) ){{0,4}}(?:{_HEART})"),
    (
        "Enlarged Cardiomediastinum",
        rf"(?<!normal )(?:{_MEDIASTINUM}|mediastinal(?= wid| enlargem)) {_LINK}{_BIG_AFTER}",
    ),
    ("Enlarged Cardiomediastinum", rf"(?:{_BIG}|prominent) (?:(?:of|the|upper|superior) ){{0,3}}(?:{_MEDIASTINUM})"),
    ("Pneumothorax", r"(?:hydro|ha?emo|pyo)?p[neu]{2,4}mo ?th?ora\w+|ptx|pleural (?:air|gas|line)|deep sulcus"),
    ("Pneumothorax", r"(?:air|gas) (?:is )?(?:in|within) the (?:\w+ )?pleural"),
    ("Pleural Effusion", r"effusions?|(?:pleural|subpulmonic) (?:fluid|collections?)|(?:hydro|ha?emo|chylo)thorax"),
    ("Pleural Effusion", r"empyema|fluid (?:is )?(?:in|within|along) the (?:\w+ ){0,2}(?:fissures?|pleural)"),
    (
        "Pleural Other",
        r"(?:pleural|fissural) (?:thickening(?: / scarring)?|scar\w*|plaques?)|fibrothorax|(?<!cystic )fibrosis",
    ),
    ("Pleural Other", r"pleural parenchymal(?= scar)|pleural calcifications?"),
    ("Consolidation", r"consolidat\w+"),
    ("Pneumonia", r"(?:broncho)?pneumonias?|pna|(?<!granulomatous )(?<!histoplasmosis )infections?|infectious"),
    ("Atelectasis", r"atelecta\w+|(?<!vertebral )collapsed?"),
    (CHRONIC, r"calcified (?:(?:right|left|hilar) ){0,2}nodules?"),
    (CHRONIC, r"rounded (?:\w+ )?(?:calcified|axillary|radiopaque) \w+"),
    (
        "Lung Lesion",
        rf"{_ROUND} (?:opacit|densit)\w+|nodul(?:es?|arity)|mass(?:es)?|tumou?rs?|neoplasms?|carcinoma|metasta\w+",
    ),
    ("Lung Lesion", r"(?:cavitary|cavitating|lung|pulmonary|spiculated) lesions?|cancer|malignancy"),
    ("Lung Opacity", rf"opaci\w+|infiltrat\w+|air ?space (?:disease|process)|scar(?:s|ring)?|{_PATCHY} densit\w+"),
    ("Lung Opacity", r"(?:interstitial|reticular) (?:markings|pattern|changes|(?:lung )?disease)|shadowing"),
    ("Lung Opacity", r"haziness|white ?out|ards|ground glass"),
    ("Fracture", r"fractur\w+|fx|broken ribs?"),
    ("Support Devices", r"tubes?|catheters?|picc|ett|ngt|cvc|cvl|lines?|pacemaker|pacer|a?icd|defibrillator|drains?"),
    ("Support Devices", r"port|portacath|mediport|tracheostomy|swan ganz|pump|iabp|lvad|ecmo|cannulas?|intubated"),
    ("Support Devices", r"(?:support|assist|cardiac) devices?|pacing (?:wires?|leads?)|(?<!scapular )tip|dobb?hoff"),
    (OTHER, r"pneumo(?:mediastinum|peritoneum|pericardium|nitis|nectomy)|free (?:\w+ )?(?:air|gas)"),
    (OTHER, r"\w*adenopathy|aneurysm\w*|dissection|tuberculosis|tb|sarcoid\w*|(?:subcutaneous|soft tissue) emphysema"),
    (OTHER, r"abscess|cavit(?:ation|ary)|aspiration|contusions?|ha?emorrhage|ha?ematoma|embol\w+|foreign bod\w+"),
    (OTHER, r"(?:mediastinal|tracheal) (?:shift|deviation)|dislocat\w+|lesions?|obstruction|perforation"),
    (OTHER, r"interstitial prominence"),
    (OTHER, rf"(?:(?<=not )|(?<=n t )|(?<=no longer )|(?<=not appear )|(?<=not look )){_SOUND}"),
    (OTHER, r"abnormal(?= ,| and| but|$)|(?:(?<=is )|(?<=are )|(?<=: )|(?<=appears )|(?<=appear )|(?<=ly ))abnormal"),
    (OTHER, rf"(?:(?<=no )|(?<=absent )|(?<=absence of )|(?<=loss of )){_MARKINGS}"),
    (OTHER, r"(?:lung|lobe|hemithorax) is (?:\w+ly )?(?:down|white|airless|deflated)"),
    (CHRONIC, r"emphysema\w*|copd|hyperinflat\w+|hernia|bronchiecta\w+|bull(?:a|ae|ous)|fibrotic"),
    (CHRONIC, r"blunt(?:ed|ing)|deformit\w+|(?<!bone )densit(?:y|ies)|lucenc\w+"),
]

_SEEN = r"(?:seen|identified|visuali[sz]ed|visible|present|evident|apparent|appreciated|demonstrated|detected|noted)"
CHANGE = (
    r"(?:chang|increas|decreas|improv|worsen|progress|reduc|enlargement of|growth|differen|resol|clear[eia]"
    r"|larger|smaller|bigger|better|worse|remov|evacuat|drained|re ?expan|doubt)\w*"
)
_DEGREE = r"\w+ly|significant|substantial|appreciable|interval|relevant|definite|further|evidence|of|major|complete"
_ADVERBS = r"(?:(?!previously|initially|formerly)(?:\w+ly|been|be|yet|now) ){0,3}"
_HERE = (
    r"today|now|bilaterally|radiographically|currently|at (?:this time|present)|(?:on|in|at|within) (?:"
    r"(?:this|these|today s|the (?:current|present))(?: chest)? (?:stud|exam|radiograph|film|imag|view|x ray)\w*"
    r"|(?:the|either|both)(?: (?:left|right|upper|middle|lower|sides?|lungs?|lobes?|bases?|apex|chest|hemithorax))+"
    r"(?= (?:[,;]|and|or|but)|$))"
)
# "Not seen" denies a finding only here and now. Any other time, study or view leaves it standing.
_ELSEWHERE = (
    rf"(?!(?: (?:{_HERE}))*+ (?:on|in|at|until|during|when|with|by|from|before|prior|earlier|last|\w+day|then"
    r"|this \w+|\d\w*|\w+ly|(?:\w+ ){1,3}(?:ago|before|earlier|prior|previous\w*))\b)"
)
_IN_PART = r"(?! (?:only|part\w+|incompletely|slightly|somewhat|minimally|in part|by \w+|to some|a little)\b)"
NEGATIVE_ANSWER = (
    rf"(?:there (?:is|are) )?(?:none|no|n|nil|neg|negative|absent|false|ruled out|not(?= {_SEEN}))"
    rf"(?: (?:definite|radiographic|convincing))?(?: (?:{_SEEN}|appreciable|evidence(?: of)?|signs?))?(?: (?:{_HERE}))?"
)
_SIGNS = r"evidence|signs?|areas?|foci|focus|findings?|features?|suggestion|appearance|xxxx"

# The kinds of cue, which negation.py reads. Here too the earlier pattern wins.
CUES: list[tuple[str, str]] = [
    # Looks like a denial, but the finding is there.
    ("still", rf"(?:no|not|without) (?:(?:{_DEGREE}|been|yet|new|or) ){{0,4}}{CHANGE}(?! (?:\w+ )?(?:opacit|evid))"),
    ("still", r"(?:partial\w*|partly|near|nearly|almost|incomplete\w*|largely|mostly|slight|some|ensure|document|for)"
              r" (?:(?:complete\w*|interval|entirely|total\w*|full\w*) ){0,2}(?:resol|clear|remov)\w+"),
    ("still", r"not only|not new|not without|not (?:\w+ly )?(?:free|clear) of"),
    ("still", rf"no longer(?= {_SOUND})|(?:no|absence of)(?= {_MARKINGS})"),
    # Doubts what stands on either side.
    ("open", rf"(?:not|cannot|can t|difficult to|unable to) {_ADVERBS}(?:exclud\w+|rule out|ruled out)|versus|vs"),
    ("open", rf"not (?:well|clearly|definitely) {_SEEN}(?! (?:\w+ ){{0,3}}(?:prior|previous\w*|lateral)\b)"),
    ("open", r"(?:is|are) (?:\w+ly )?(?:possible|suspected|questioned|unlikely)|(?:may|might|could) be present"),
    # Denies what came before.
    ("gone", rf"(?:not|no longer) {_ADVERBS}{_SEEN}{_ELSEWHERE}|absent{_ELSEWHERE}|: none$|(?:removal|negative)$"),
    ("gone", rf"(?:resolved|cleared|removed|ruled out|excluded|discontinued|disappeared|taken out){_IN_PART}"),
    # Deny what follows.
    ("ended", r"(?:resolution|removal|clearing|clearance) of"),
    ("no", r"no longer an?|no|without|neither|(?:negative|neg|free|clear) (?:of|for)|absence of|nil"),
    ("no", r"not (?:see|show|identify|demonstrate|reveal)(?: an?)?|not(?= an? )"),
    ("no", r"not (?:suggestive of|consistent with|typical of)|(?:(?<=and )|(?<=are ))clear(?= air ?space)"),
    ("to_suggest", r"to (?:suggest|indicate)(?: an?| the presence of)?"),
    ("implies", r"suggest(?:s|ing|ive of)|indicative of|(?:consistent|compatible|in keeping) with|representing"),
    ("implies", r"(?:suspicious|concerning|worrisome) (?:for|of)"),
    ("example", r"(?:, )?(?:such as|including|for (?:example|instance))(?: ,)?(?: an?)?"),
    ("maybe", r"may|might|could|possibl[ey]|probable|question\w*|equivocal|suspect\w*|suspicion|perhaps|query|\?|if"),
    ("maybe", r"rule out|r / o|(?:evaluate|evaluation|assess|correlate|concern) for|exclude|differential|history of"),
    ("or", r"and / or|or|nor|/"),
    ("and", r",|and"),
    ("plain", rf"(?:{_SIGNS}|development) (?:of|for)(?: an?)?|the presence of|(?:moderate|medium) (?:to|or) large"),
    ("plain", r"clear (?:evidence|signs?) of|acute ,(?= displaced)|convincing|bone|bony|space|specific|new or"),
    ("plain", r"air space|soft tissue|chest|rib|lung|lobe|upper|lower|middle|mid|acute|gross|overt|frank|discrete|any"),
    ("stays", r"(?:has|have|is|are) (?:\w+ly )?(?:increased|decreased|enlarged|grown|worsened|progressed|expanded)"),
    ("summary", r"findings?|abnormalit\w+|disease|process|(?:immediate )?complications?|pathology"),
    ("verb", r"is|are|was|were|has|have|had|appears?"),
    ("stop", r"but|however|although|though|yet|except|apart|aside|besides|other than|despite|whereas|while|which"),
    ("stop", r"there|shows?|showing|demonstrates?|reveals?|only|just|because|not|otherwise|:|-"),
    ("link", r"with|after|following|since|post|due|from|by|causing|given|now|plus"),
    ("place", r"the|this|of|in|on|at|to|within|around|along|over|overlying|for|adjacent|near"),
    ("stays", r"persists?|remains?|unchanged|stable|again|still|larger|smaller|worse|present|recurred"),
    ("stays", r"measures|measuring"),
    ("stays", r"enlarging|increasing|decreasing|improv\w+|developed|reaccumulated|returned|redemonstrated"),
    ("size", r"small|tiny|trace|minimal|mild|moderate|massive|severe|slight|persistent|known|old|healed|an?|\d+\w*"),
    ("side", r"large|left|right|bilateral|bibasilar|apical|basal|basilar|new|tension|residual|recurrent|loculated"),
    ("normal", r"normal\w*|clear|unremarkable|negative|intact|nad|wnl"),
    ("plain", r"\w+(?:al|ic|ar|ed|ent|ant|ive|ous|ble|ary|ly|ite)|xxxx|patchy|streaky|sided|consolidating|underlying"),
]  # fmt: skip

# Words that may stand between a finding and "has resolved". Any other could be a new subject.
BEFORE_GONE = (
    r"is|are|was|were|has|have|had|been|appears?|to|now|since|then|also|in|on|at|of|the|this|a|left|right|bilateral"
    r"|sided|apex|apical|bases?|basal|lung|lobe|upper|lower|middle|mid|zone|chest|previous(?:ly)?|prior|earlier|seen"
    r"|noted|described|identified|demonstrated|study|exam|examination|radiograph|film|interval|completely|fully"
    r"|entirely|essentially|xxxx"
)
# "Resolution of" denies only after these, and any word of degree that stands between. All else limits it.
WHOLLY = r"complete|full|total|interval|apparent|successful|satisfactory|spontaneous|an?|the"
BEFORE_ENDED = (
    r"xxxx|been|is|was|with|after|following|since|post|now|and|,|:|-|but|shows?|showing|demonstrates?|reveals?"
)
NOT_ENDED = (
    rf"\b(?:is|are|was|were|has|have|had|appears?)\b(?! (?:(?:been|again|also|now) )?(?:{_SEEN}|occurred)\b)"
    r"|\b(?:not|cannot|remains?|may|might|could|should|would|will)\b|: none|\?"
)
PARTLY = r"most|much|some|part|partial|half|majority|slow|gradual|slight|minimal|incomplete"
# A clause that leaves out its finding says where it is, and that it is there: "; moderate on the left".
_SIDE = r"(?:left|right|l|r|other side|opposite side|contralateral\w*)"
WHERE = (
    rf"\b(?:on|at|in|unlike) (?:the )?{_SIDE}\b|^(?:the )?{_SIDE}(?: sided?| lung)? (?:one|:|is|has"
    rf"|persists|remains)\b|^{_SIDE} :"
)
THERE = r"one|two|three|several|multiple|large|new|residual|recurrent|loculated|dense|extensive|patchy|positive|yes"
LOCATION = rf"{_SIDE}|{_SEEN}|it|that|other|opposite|side|base|apex|zone|lobe|lung|cm|mm|size|also"
# Words that may describe a pneumothorax late in a denied list. With any other, it is taken as asserted.
IN_DENIED_LIST = (
    rf"(?:{_SIGNS}) (?:of|for)(?: an?)?|large|definite|visible|appreciable|significant|obvious|evident|discernible"
    r"|sizable|sizeable|gross|any|new|visuali[sz]ed|xxxx"
)
IN_DENIED_EXAMPLE = rf"(?:{_SIGNS}) (?:of|for)(?: an?)?|any|pleural|pulmonary|focal|acute|rib"


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


CHEST = _words("""
    airspace airway aorta aortic apex apices atrium bronchi bronchus cardiac cardiomediastinal cardiomediastinum
    cardiopulmonary cardiothoracic carina chest clavicle costophrenic cxr diaphragm fissure heart hemidiaphragm
    hemithorax hila hilar hilum intrathoracic lingula lobe lung mediastinal mediastinum perihilar pleura pleural
    pulmonary retrocardiac rib sternotomy sternum svc thoracic thorax trachea vasculature vascularity
""")
OTHER_BODY_PARTS = _words("""
    abdomen abdominal ankle appendix bladder bowel brain breast elbow femur finger foot hand head hip humerus
    intracranial kidney knee liver lumbar pelvis prostate retina shoulder sinus skin skull spleen thyroid tibia wrist
""")
# What a clause can be about, other than a finding.
THINGS = _words("""
    alignment angle appearance arch artery artifact body bone cabg calcification change clip contour device disc
    elevation endplate eventration fat fusion granuloma hardware implant joint lead lymph marking neck nipple node
    osteophyte pad prosthesis recess shadow silhouette spine spur stent stomach structure sulci sulcus surgery
    tissue valve vein vertebra vessel volume wall wire xxxx
""")
ENGLISH = CHEST | OTHER_BODY_PARTS | THINGS | _words("""
    a about above across after again against ago all almost along also although an and another any apart are around as
    at be because been before behind below beneath besides between both but by can cannot could despite did do does due
    during each either except far few first for from further had has have here however i if in into is it its just last
    least less like may might more most much near neither never no none nor not now of on once one only onto or other
    otherwise out over per perhaps rather same second see several should since so some somewhat still such than that the
    their then there these they this those though three through throughout time to today too toward two under until up
    upon versus very vs was well were whereas which while will with within without would yes yesterday yet

    abnormal absence absent active acute adjacent age air alveolar amount anterior ap apical apparent appear appropriate
    area aspect atherosclerotic basal base baseline basilar bibasilar biapical bilateral bony borderline central
    chronic clear clearance clinical cm comparison compatible complete complication component concern confirm consider
    consistent contralateral contrast correlate correlation ct current day decrease deep definite degenerative
    demonstrate dense development diffuse discrete disease distal edge end enlargement ensure evaluate evaluation
    evidence evident exam examination exclude expect extensive failure faint false field film finding fluid focal focus
    follow followup free frontal full gas gradual greater gross half high huge identify image impression improvement
    increase indicate inferior infiltrate intact internal interstitial interval irregular jugular junction known lack
    large larger lateral left level limit linear little lobar long longer loss low lower major margin massive measure
    medial mid middle midline midlung mild minimal minor mm moderate modest month multifocal multiple nad neg negative
    new nil nodular normal note old outside overall overt pa parenchyma parenchymal partial patchy patient pattern
    peripheral persist persistent place placement poor portable position positive possible post posterior presence
    present previous prior probable process progressive project prominence prominent proximal question radiograph
    radiographic ray recent recommend recurrent reflect region remain removal repeat report represent residual
    resolution resolve reveal right rule scan seen segment segmental severe shift show side sign significant similar
    size skeletal slight slow small smaller soft space specific stable status streaky study subclavian subsegmental
    subtle suggest suggestive superior supine support surgical suspect tension tiny total trace true typical unable
    unremarkable upper vague vascular view visible week wide wnl worse x year zone
""")  # fmt: skip
# Suffixes that are rare in other languages.
ENGLISH_ENDINGS = ("ed", "ing", "ly", "ness", "ity", "ous", "ectomy", "otomy", "ostomy", "pathy", "plasty", "osis")

# Denials, sides, small words and findings of languages that share words with English reports. Without accents.
FOREIGN = _words("""
    hay sin el los las una derecho derecha izquierdo izquierda derrame neumotorax neumonia torax pulmonar pulmonares
    pulmon pulmones corazon cardiaca cardiaco cardiomegalia normales
    nao sem uma direito direita esquerdo esquerda pneumotorax pulmao coracao
    pas une aucun aucune avec dans droit droite gauche epanchement poumon poumons pulmonaire coeur normale thoracique
    kein keine keinen ohne nicht und mit rechts links erguss pleuraerguss lunge herz
    senza della destro destra sinistro sinistra versamento pneumotorace polmonare polmone cuore
    geen niet het een zonder ingen inga ikke inte hoyre hojre hoger venstre vanster
    bez brak nie yok tidak kanan kiri khong fara stang drept
""")

# What a model or a server says in place of a report.
FAILURE = (
    r"(?<!recognition )(?<!transcription )(?<!typographical )error|\w+(?:error|exception)|exception(?! of)|traceback"
    r"|timed out|time ?out|out of memory|not found|(?:service|server|model) (?:is )?unavailable|retry"
    r"|^failed(?! \w+ of| to)|went wrong|(?:inference|generation|analysis|request|job) failed"
    r"|failed to (?:load|read|open|generate|process|connect|parse)|not loaded|sorry|apolog\w+|as an ai|language model"
    r"|(?:i|we) (?:m |am |are )?(?:can t|cannot|can not|could not|couldn t|won t|will not|unable to|not able to)"
    r"(?! (?:\w+ly )?(?:exclude|rule out))|(?:i|we) (?:do not|don t) (?:have|know)|(?:i m|i am) not|i (?:need|must)"
    r"|(?:please|kindly|you) (?:upload|provide|attach|resend|share|consult)|without (?:an|the) image"
    r"|no (?:(?!prior|previous|comparison|old|lateral)\w+ ){0,2}(?:image|picture|radiograph|film|x ray|file|data)s?"
    r" (?:\w+ ){0,2}(?:provided|attached|uploaded|received|found|given|here|detected)|not an? chest"
    r"|(?:cannot|can t|could|could not) be (?:interpreted|generated|read|processed|given|loaded|extracted)"
    r"|(?:this|your) (?:picture|photo\w*)|insert \w+ here"
    r"|^no (?:chest )?(?:image|radiograph|film|x ray)s? (?:is |are |was |were )?available$|^no (?:comment|opinion)"
    r"|(?:not|n t) see (?:the|an?|any) (?:chest )?(?:image|picture|radiograph|x ray)|^no (?:lungs|chest) in"
    r"|^(?:please )?(?:describe|write|generate|summari[sz]e) (?:the|this|an?)|^an? (?:normal|typical) chest x ray shows"
)
