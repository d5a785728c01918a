CREATE NODE TABLE Entity(id STRING PRIMARY KEY);
CREATE NODE TABLE Passage(id STRING PRIMARY KEY, body STRING, embedding DOUBLE[3]);
CREATE REL TABLE MENTIONS(FROM Passage TO Entity, frequency INT64);
CREATE
  (dune:Entity {id: 'Dune'}), (herbert:Entity {id: 'Frank Herbert'}), (lynch:Entity {id: 'David Lynch'}),
  (novel:Passage {id: 'novel', body: 'Dune is a novel by the author Frank Herbert.', embedding: [0.9, 0.1, 0.1]}),
  (film:Passage {id: 'film', body: 'David Lynch directed a film of Dune.', embedding: [0.3, 0.0, 0.9]}),
  (birth:Passage {id: 'birth', body: 'Frank Herbert was born in Tacoma.', embedding: [0.4, 0.9, 0.0]}),
  (director:Passage {id: 'director', body: 'David Lynch was born in Missoula.', embedding: [0.0, 0.7, 0.7]}),
  (novel)-[:MENTIONS {frequency: 4}]->(dune), (novel)-[:MENTIONS {frequency: 4}]->(herbert),
  (film)-[:MENTIONS {frequency: 1}]->(dune), (film)-[:MENTIONS {frequency: 3}]->(lynch),
  (birth)-[:MENTIONS {frequency: 4}]->(herbert), (director)-[:MENTIONS {frequency: 2}]->(lynch);
