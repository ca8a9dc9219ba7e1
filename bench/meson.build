executable('baseline', 'baseline.c')
