"""`roundel export`: writes a trained model in a form that is served without Roundel."""
